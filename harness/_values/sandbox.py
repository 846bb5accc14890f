"""What a confined agent may touch, beyond what its policy gives it."""

from collections.abc import Iterable
from pathlib import Path

import attrs

from .._util import checks
from .._util.aliases import StrPath


def _paths(value: Iterable[StrPath]) -> tuple[Path, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ValueError("a sandbox's read and write must be lists of paths")
    return tuple(checks.path(each, "a path of the sandbox") for each in value)


@attrs.frozen(kw_only=True)
class Sandbox:
    """Confines the agent, and widens what it may touch.

    Attributes:
        read: Files and folders that it may also read.
        write: Files and folders that it may also read and change.
    """

    read: tuple[Path, ...] = attrs.field(default=(), converter=_paths)
    write: tuple[Path, ...] = attrs.field(default=(), converter=_paths)
