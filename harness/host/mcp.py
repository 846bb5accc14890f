"""The MCP servers of a client's sessions, as the agent is told of them."""

from collections.abc import Awaitable, Callable, Mapping

from ..errors import UnsupportedOperation
from ..secrets import Secrets
from ..servers import HttpServer, McpServer
from ..settings import Settings
from ..wire.codec import Json
from ..wire.messages import Capabilities
from .turn import SessionOwner


class McpServers:
    def __init__(
        self,
        settings: Settings,
        secrets: Secrets,
        start_service: Callable[[Callable[[], Awaitable[None]]], None],
    ) -> None:
        self._settings = settings

    async def acquire(self, owner: SessionOwner, capabilities: Capabilities) -> list[Json]:
        """The `mcpServers` for a session that is about to be opened."""
        servers = self._settings.mcp_servers
        for server in servers:
            if isinstance(server, HttpServer) and not capabilities.mcp_capabilities.get("http"):
                raise UnsupportedOperation(
                    f"the agent cannot reach {server.name!r}: its session/new takes no HTTP MCP "
                    "servers",
                    "session/new",
                )
        return [_describe(server) for server in servers]

    def release(self, owner: SessionOwner) -> None:
        """The session has left its process. It may not have acquired anything."""

    def close(self) -> None:
        """The client is closing: end whatever was given to `start_service`."""


def _describe(server: McpServer) -> Json:
    if isinstance(server, HttpServer):
        headers = _pairs(server.headers)
        return {"type": "http", "name": server.name, "url": server.url, "headers": headers}
    program, *arguments = server.command
    return {"name": server.name, "command": program, "args": arguments, "env": _pairs(server.env)}


def _pairs(mapping: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in mapping.items()]
