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
    """The sandbox of one principal's process, which holds whatever the policy allows.

    Attributes:
        own: Their store, or None if they go on in the shared one.
        hidden: Folders that are out of reach, but for the paths granted inside them.
        home: The user's home, if `own` takes its place.
    """

    own: Path | None = None
    hidden: tuple[Path, ...] = attrs.field(default=(), converter=_paths)
    home: Path | None = None
