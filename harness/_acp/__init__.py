"""The protocol: JSON, JSON-RPC and ACP's messages."""
