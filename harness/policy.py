"""What the agent may do, as plain values."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias

import attrs

from .events import Diff


@attrs.frozen(kw_only=True)
class PermissionRequest:
    """Something the agent asks to do."""

    session: str | None
    principal: str | None
    tool_call_id: str
    title: str
    kind: str = "other"
    name: str | None = None
    input: Any = None
    command: str | None = None
    paths: tuple[str, ...] = ()
    diffs: tuple[Diff, ...] = ()


PermissionCallback: TypeAlias = Callable[[PermissionRequest], Awaitable[bool]]
Permissions: TypeAlias = Literal["read-only", "edit", "allow-all"] | PermissionCallback


def check_permissions(value: Permissions) -> Permissions:
    if not callable(value) and value not in ("read-only", "edit", "allow-all"):
        raise ValueError(
            "permissions must be 'read-only', 'edit', 'allow-all' or an async function, "
            f"not {value!r}"
        )
    return value
