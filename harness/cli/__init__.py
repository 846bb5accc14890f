"""The `acp-harness` command."""
