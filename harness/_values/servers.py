"""The MCP servers that an agent is given."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import attrs

from .._util import checks

if TYPE_CHECKING:
    import httpx2
TOOLS_SERVER = "app"
"""The name of the MCP server through which the agent sees the `tools` setting."""


def _name(value: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", value):
        raise ValueError(f"bad MCP server name {value!r}: use 1 to 64 letters, digits, '_' or '-'")
    return value


def env(value: Mapping[str, str]) -> Mapping[str, str]:
    return checks.strings(value, "env")


def headers(value: Mapping[str, str]) -> Mapping[str, str]:
    return checks.headers(value, "headers")


@attrs.frozen
class StdioServer:
    """An MCP server that the agent starts. `command` is an argv list."""

    name: str = attrs.field(converter=_name)
    command: tuple[str, ...] = attrs.field(converter=checks.argv, repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, converter=env, repr=False)


@attrs.frozen
class HttpServer:
    """An MCP server that speaks streamable HTTP."""

    name: str = attrs.field(converter=_name)
    url: str = attrs.field(converter=checks.http_url, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, converter=headers, repr=False)


McpServer: TypeAlias = StdioServer | HttpServer

McpAuth: TypeAlias = Callable[
    [HttpServer, str | None], Awaitable["httpx2.Auth | Mapping[str, str] | None"]
]
"""Gives a principal's credentials for one request to a server: an auth, headers, or none."""


def check_servers(value: Iterable[McpServer]) -> tuple[McpServer, ...]:
    servers = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(server, McpServer) for server in servers):
        raise ValueError("mcp_servers must be a list of StdioServer and HttpServer")
    names = [server.name for server in servers]
    if twice := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"two MCP servers are named {twice.pop()!r}: give each its own name")
    if TOOLS_SERVER in names:
        raise ValueError(f"the MCP server name {TOOLS_SERVER!r} is kept for `tools`: use another")
    return servers
