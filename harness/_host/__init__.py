"""What we answer for the agent: permissions, files, terminals and MCP servers."""
