"""Reads what a tool call would do from what the agent says of it."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator

import attrs

from .._acp.messages import ToolCall
from .._util.aliases import Json
from .._values.policy import CHANGING, READING, PermissionRequest
from .._values.servers import TOOLS_SERVER
from .._values.settings import Settings
from .access import Access, Search
from .owner import SessionOwner

_PATH_ARGUMENTS = ("path", "file_path", "filePath", "filepath", "dir_path", "notebook_path")
_FOLDER_ARGUMENTS = ("cwd", "workdir", "working_dir", "dir_path", "directory")
_GLOB_ARGUMENTS = ("glob", "include", "include_pattern")
_LISTING_TOOLS = ("glob", "list", "list_directory", "ls", "tree")
_LEAVES_ITS_FOLDER = re.compile(r"(^|[{,])[/~]|\.\.")


def describe(call: ToolCall, owner: SessionOwner) -> PermissionRequest:
    request = PermissionRequest(
        session=owner.name,
        principal=owner.principal,
        tool_call_id=call.tool_call_id,
        title=call.title or call.name or "",
        name=call.name,
        input=call.raw_input,
        paths=tuple(each.path for each in call.locations or ()),
        diffs=call.diffs,
    )
    return with_kind(request, call.kind or "other")


def with_kind(request: PermissionRequest, kind: str) -> PermissionRequest:
    """The request as one of this kind, with the command or the paths that its input names."""
    arguments = request.input if isinstance(request.input, dict) else {}
    command = arguments.get("command") if kind == "execute" else None
    if isinstance(command, list):
        command = shlex.join(map(str, command))
    paths = [*request.paths, *(diff.path for diff in request.diffs)]
    paths += _texts(arguments, _PATH_ARGUMENTS)
    # A search of the web has a query in place of a pattern.
    if kind == "search" and isinstance(pattern := arguments.get("pattern"), str):
        paths = paths or ["."]
        if (request.name or "").lower() == "glob" and _LEAVES_ITS_FOLDER.search(pattern):
            paths.append(pattern if pattern.startswith("/") and ".." not in pattern else "/")
    if kind == "execute":
        escalates = arguments.get("sandbox_permissions") not in (None, "use_default")
        leaves = escalates or bool(arguments.get("dangerouslyDisableSandbox"))
        request = attrs.evolve(
            request,
            cwd=request.cwd or next(_texts(arguments, _FOLDER_ARGUMENTS), None),
            leaves_sandbox=request.leaves_sandbox or leaves,
        )
    return attrs.evolve(
        request,
        kind=kind,
        command=command if isinstance(command, str) else None,
        paths=tuple(paths) if kind in READING + CHANGING else (),
    )


def access(request: PermissionRequest) -> Access:
    """What a request that is no command does to the disk."""
    if request.kind != "search":
        return Access(request.kind, request.paths)
    if (request.name or "").lower() in _LISTING_TOOLS:
        return Access("search", request.paths, names_only=True)
    arguments = request.input if isinstance(request.input, dict) else {}
    search = Search(patterns=tuple(_texts(arguments, ["pattern"])) or None)
    return Access("search", request.paths, search.within(_texts(arguments, _GLOB_ARGUMENTS)))


def _texts(arguments: Json, keys: Iterable[str]) -> Iterator[str]:
    return (text for key in keys if isinstance(text := arguments.get(key), str) and text)


def as_mcp_call(
    settings: Settings, request: PermissionRequest, prefix: Callable[[str], str]
) -> PermissionRequest:
    """The request with its `server`, if its name is `prefix(server)` and then a tool's.

    A name that two servers could have given belongs to neither.
    """
    name = request.name or ""
    owners = [each for each in server_names(settings) if name.startswith(prefix(each))]
    if not owners:
        return request
    tool = name.removeprefix(prefix(owners[0]))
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
