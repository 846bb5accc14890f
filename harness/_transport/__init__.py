"""Lines to an agent: a child process, a stream or a WebSocket."""
