"""MCP servers for goose, which stores with a conversation all that it is told of them.

So it is told the names of variables, and what may be secret is in its environment alone. That
also gives a stored conversation the servers of the process that reopens it.
"""

import hashlib
import re
import shlex
from collections.abc import Iterable

from .._util.aliases import Json
from .._values.servers import HttpServer, StdioServer
from .._values.settings import Settings


def variables(settings: Settings, hidden: Iterable[str]) -> dict[str, str]:
    """What `extension` refers to. No server inherits these, or the `hidden` ones."""
    values: dict[str, str] = {}
    for server in settings.mcp_servers:
        if isinstance(server, HttpServer) and not settings.mcp_auth:
            values[_variable(server.name, "")] = server.url
            values |= {_variable(server.name, name): v for name, v in server.headers.items()}
    programs = {_variable(s.name): s for s in settings.mcp_servers if isinstance(s, StdioServer)}
    unset = f"unset {shlex.join([*values, *programs, *hidden])}"
    return values | {name: f"{unset}\n{_script(server)}" for name, server in programs.items()}


def extension(settings: Settings, server: Json) -> Json:
    """One of a session's `mcpServers`, in goose's terms.

    A route on our loopback is not known at launch, so it is stored. It ends with its session.
    """
    name = server["name"]
    is_configured = any(name == each.name for each in settings.mcp_servers)
    if is_configured and "command" in server:
        line = f'eval "$(printenv {_variable(name)})"'
        server = server | {"command": "/bin/sh", "args": ["-c", line], "env": []}
    elif is_configured and not settings.mcp_auth:
        keys = {each["name"]: _variable(name, each["name"]) for each in server["headers"]}
        headers = [{"name": header, "value": f"${{{key}}}"} for header, key in keys.items()]
        url = _variable(name, "")
        server = server | {"url": f"${{{url}}}", "headers": headers}
        return {"type": "mcp", "server": server, "envKeys": [url, *keys.values()]}
    return {"type": "mcp", "server": server}


def _variable(*about: str) -> str:
    return "ACP_HARNESS_MCP_" + hashlib.sha256(repr(about).encode()).hexdigest()[:16].upper()


def _script(server: StdioServer) -> str:
    # Any user can see a program's arguments, so `env` gets only what no shell can name.
    plain = [name for name in server.env if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
    exports = "".join(f"export {name}={shlex.quote(server.env[name])}\n" for name in plain)
    odd = [f"{name}={value}" for name, value in server.env.items() if name not in plain]
    return f"{exports}exec {shlex.join([*(['env', *odd] if odd else []), *server.command])}"
