"""What a process may touch: the one description that every back end carries out."""

import enum
import os
from collections.abc import Callable, Iterator, Mapping

from .._util.aliases import StrPath

_MOST_LINKS = 40  # As in the kernel.


class Access(enum.IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class Listed(str):
    """A folder of which only the names are needed."""


class Reach:
    """Grants and limits on real paths, each for a file or a folder with all that is in it.

    A grant raises the access that a path has from the folders above it, and a limit lowers it.
    So "everything but the store, though this part of it" is two grants and a limit.

    Attributes:
        links: The symbolic links through which the granted paths were named.
        listed: Folders that can be listed, for the sake of what is granted in them.
        movable: The limited paths whose folders may be renamed all the same.
        stand_ins: What to show in place of a read-only file, if what is out of reach looks absent.
    """

    def __init__(self) -> None:
        self.links: dict[str, str] = {}
        self.listed: set[str] = set()
        self.movable: set[str] = set()
        self.stand_ins: dict[str, Callable[[], bytes | None]] = {}
        self._grants: dict[str, Access] = {}
        self._limits: dict[str, Access] = {}
        self._real = {"/": "/"}

    def grant(self, path: StrPath, access: Access) -> str:
        """Returns the real path."""
        real = self.resolve(path)
        self._grants[real] = max(access, self._grants.get(real, access))
        return real

    def limit(self, path: StrPath, access: Access) -> None:
        real = self.resolve(path)
        self._limits[real] = min(access, self._limits.get(real, access))

    def access(self, real: str) -> Access:
        access = Access.NONE
        for each in (*reversed(list(parents(real))), real):
            access = max(access, self._grants.get(each, access))
            access = min(access, self._limits.get(each, access))
        return access

    def rules(self) -> dict[str, Access]:
        """The paths at which the access changes, each after the folders above it."""
        rules: dict[str, Access] = {}
        for path in sorted({*self._grants, *self._limits}):
            if (access := self.access(path)) != inherited(rules, path):
                rules[path] = access
        return rules

    def resolve(self, path: StrPath, depth: int = 0) -> str:
        """As `os.path.realpath` for an absolute path, noting the links on the way."""
        path = os.fspath(path)
        if path not in self._real:
            folder, _, name = path.rpartition("/")
            above = self.resolve(folder or "/", depth)
            real = os.path.normpath(os.path.join(above, name))
            if depth < _MOST_LINKS and os.path.islink(real):
                target = self.links[real] = os.readlink(real)
                real = self.resolve(os.path.join(above, target), depth + 1)
            self._real[path] = real
        return self._real[path]


def inherited(rules: Mapping[str, Access], path: str) -> Access:
    """The access that a path has from the folders above it."""
    return next((rules[folder] for folder in parents(path) if folder in rules), Access.NONE)


def parents(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := path.rpartition("/")[0] or "/")


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def entries(folder: StrPath) -> list[os.DirEntry[str]]:
    """What is in a folder, or nothing if it cannot be listed."""
    try:
        with os.scandir(folder) as listing:
            return list(listing)
    except OSError:
        return []


def text_of(path: StrPath, size: int = 64 * 1024) -> str:
    """The start of a file, or nothing if it is no regular file that can be read."""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.fsdecode(file.read(size)).removeprefix("\ufeff").replace("\0", "")
    except OSError:
        pass
    return ""
