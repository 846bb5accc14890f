"""Reads what a tool call would do from what the agent says of it."""

import shlex
from collections.abc import Iterator

import attrs

from ..policy import CHANGING, READING, PermissionRequest
from ..servers import TOOLS_SERVER
from ..settings import Settings
from ..wire.messages import ToolCall
from .turn import SessionOwner

_PATH_ARGUMENTS = ("path", "file_path", "filePath", "filepath", "dir_path", "notebook_path")


def describe(call: ToolCall, owner: SessionOwner) -> PermissionRequest:
    arguments = call.raw_input if isinstance(call.raw_input, dict) else {}
    command = arguments.get("command") if call.kind == "execute" else None
    if isinstance(command, list):
        command = shlex.join(map(str, command))
    paths = [each.path for each in call.locations or ()] + [diff.path for diff in call.diffs]
    paths += [path for key in _PATH_ARGUMENTS if isinstance(path := arguments.get(key), str)]
    return PermissionRequest(
        session=owner.name,
        principal=owner.principal,
        tool_call_id=call.tool_call_id,
        title=call.title or call.name or "",
        kind=call.kind or "other",
        name=call.name,
        input=call.raw_input,
        command=command if isinstance(command, str) else None,
        paths=tuple(paths) if call.kind in READING + CHANGING else (),
        diffs=call.diffs,
    )


def as_mcp_call(settings: Settings, request: PermissionRequest, prefix: str) -> PermissionRequest:
    """The request with its `server`, if its name is `prefix.format(server)` and then a tool's.

    A name that two servers could have given belongs to neither.
    """
    name = request.name or ""
    owners = [each for each in server_names(settings) if name.startswith(prefix.format(each))]
    if not owners:
        return request
    tool = name.removeprefix(prefix.format(owners[0]))
    # A server in the user's own agent config could be named "app_x", and so pass for ours.
    ours = [getattr(function, "__name__", None) for function in settings.tools]
    if len(owners) > 1 or (ours and owners == [TOOLS_SERVER] and tool not in ours):
        return mcp_call(request, None, name)
    return mcp_call(request, owners[0], tool)


def mcp_call(request: PermissionRequest, server: str | None, tool: str) -> PermissionRequest:
    """What a server's tool does is unknown, whatever its arguments are called."""
    return attrs.evolve(request, kind="other", name=tool, server=server, command=None, paths=())


def server_names(settings: Settings) -> Iterator[str]:
    yield from (server.name for server in settings.mcp_servers)
    if settings.tools:
        yield TOOLS_SERVER
