"""The MCP servers of a client's sessions, as the agent is told of them.

Python tools, and servers whose credentials the agent must not hold, stand behind routes of one
loopback server. A session has its own tools route, which is how a call is traced to it. The
sessions of a principal share their route to a server, because some agents keep one connection
for each server name, whichever session named it last.
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from .._acp.messages import Capabilities
from .._util.aliases import Json
from .._values.errors import UnsupportedOperation
from .._values.secrets import Secrets
from .._values.servers import TOOLS_SERVER, HttpServer, McpServer
from .._values.settings import Settings
from .owner import SessionOwner

if TYPE_CHECKING:
    from .mcp_loopback import App, Loopback


class McpServers:
    _loopback: "Loopback | None" = None

    def __init__(
        self,
        settings: Settings,
        secrets: Secrets,
        start_service: Callable[[Callable[[], Awaitable[None]]], None],
    ) -> None:
        self._servers = settings.mcp_servers
        self._http = [server for server in self._servers if isinstance(server, HttpServer)]
        self._routed: dict[str, Callable[[SessionOwner], App]] = {}
        auth = settings.mcp_auth if self._http else None
        if not (settings.tools or auth):
            return
        try:
            from . import mcp_loopback, mcp_proxy, mcp_tools
        except ImportError as error:
            raise ImportError(
                "`tools` and `mcp_auth` need the mcp extra: pip install 'trio-acp-harness[mcp]'"
            ) from error
        self._loopback = mcp_loopback.Loopback(secrets, start_service)
        if auth:
            for server in self._http:
                self._routed[server.name] = partial(mcp_proxy.Proxy, server, auth, secrets)
        if settings.tools:
            toolbox = mcp_tools.Toolbox(settings.tools, secrets)
            self._routed[TOOLS_SERVER] = partial(mcp_tools.ToolServer, toolbox)

    async def acquire(self, owner: SessionOwner, capabilities: Capabilities) -> list[Json]:
        """The `mcpServers` for a session that is about to be opened."""
        if (self._http or self._routed) and not capabilities.mcp_capabilities.get("http"):
            what = repr(self._http[0].name) if self._http else "the `tools`"
            raise UnsupportedOperation(
                f"the agent cannot reach {what}: its session/new takes no HTTP MCP servers",
                "session/new",
            )
        servers = {server.name: server for server in self._servers}
        for name, make_app in self._routed.items():
            assert self._loopback
            key = (name, owner if name == TOOLS_SERVER else owner.principal)
            url = await self._loopback.hold(key, owner, partial(make_app, owner))
            servers[name] = HttpServer(name, url)
        return [_describe(server) for server in servers.values()]

    def release(self, owner: SessionOwner) -> None:
        """The session has left its process. It may not have acquired anything."""
        if self._loopback:
            self._loopback.release(owner)

    def close(self) -> None:
        """The client is closing: end whatever was given to `start_service`."""
        if self._loopback:
            self._loopback.close()


def _describe(server: McpServer) -> Json:
    if isinstance(server, HttpServer):
        headers = _pairs(server.headers)
        return {"type": "http", "name": server.name, "url": server.url, "headers": headers}
    program, *arguments = server.command
    return {"name": server.name, "command": program, "args": arguments, "env": _pairs(server.env)}


def _pairs(mapping: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in mapping.items()]
