"""ACP messages, JSON-RPC, framing and the child process."""
