"""The true diff of a change, for an agent that shows a file that it overwrites as a new one."""

import os
from contextlib import suppress

import attrs

from .._acp.rpc import RequestError
from .._host import files
from .._host.judge import Judge
from .._util.aliases import Json
from .._values.events import Diff
from .._values.policy import PermissionRequest
from .._values.settings import Settings
from .launch import policy


async def old_text(settings: Settings, request: PermissionRequest, path: str) -> str | None:
    """A file's text, or None if there is no file. It is "" if it cannot or may not be read.

    Whoever sees a request would otherwise see any file that the model tries to overwrite.
    """
    rules = policy(settings)
    if callable(rules.base):
        rules = attrs.evolve(rules, base="read-only")
    judge = Judge(attrs.evolve(settings, permissions=rules))
    with suppress(OSError, ValueError, RequestError):
        real = judge.real_path(path)
        if not os.path.exists(real):
            return None
        if await judge.allows(attrs.evolve(request, kind="read", paths=(real,), diffs=())):
            return await files.read(settings, real, None, None)
    return ""


def showing(tool_call_id: str, diff: Diff) -> Json:
    """The update that gives a tool call this diff."""
    item = {"type": "diff", "path": diff.path, "oldText": diff.old_text, "newText": diff.new_text}
    return {"sessionUpdate": "tool_call_update", "toolCallId": tool_call_id, "content": [item]}
