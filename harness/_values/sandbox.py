"""What a confined agent may touch, beyond what its policy gives it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs

from .._util import checks
from .._util.aliases import StrPath


def _paths(value: Iterable[StrPath]) -> tuple[Path, ...]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise ValueError("a sandbox's read and write must be lists of paths")
    paths = tuple(value)
    for path in paths:
        checks.path(path, "a path of the sandbox")
    # Links are left in, so that a path can still be reached by the name that it was given.
    return tuple(Path(os.path.expanduser(path)).absolute() for path in paths)


@attrs.frozen(kw_only=True)
class Sandbox:
    """Confines the agent, and widens what it may touch.

    Attributes:
        read: Files and folders that it may also read.
        write: Files and folders that it may also read and change.
    """

    read: tuple[Path, ...] = attrs.field(default=(), converter=_paths)
    write: tuple[Path, ...] = attrs.field(default=(), converter=_paths)


@attrs.frozen(kw_only=True)
class Partition(Sandbox):
    """Also keeps folders from the agent, whatever the policy allows.

    Attributes:
        hidden: Folders that are out of reach, but for the paths granted inside them.
        open: Whether everything else is in reach, as if there were no sandbox.
    """

    hidden: tuple[Path, ...] = attrs.field(default=(), converter=_paths)
    open: bool = False
