"""What a request would do to the disk, and where the agent's paths lead."""

import os
import posixpath
from collections.abc import Iterable

import attrs

from .._values import protected
from .._values.settings import Settings


@attrs.frozen(kw_only=True)
class Search:
    """Which text a search of a folder shows.

    Attributes:
        patterns: It shows the lines that match one of these. None means any line.
        only: If there are any, it looks only in the files that match one of these globs.
        skipped: It leaves out the files that match one of these globs.
        skips_hidden: It leaves out what starts with a dot, unless an ignore file says otherwise.
    """

    patterns: tuple[str, ...] | None = None
    only: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    skips_hidden: bool = False

    def within(self, globs: Iterable[str]) -> "Search":
        """This search, limited by ripgrep's globs, of which the last that matches decides."""
        only, skipped = list(self.only), list(self.skipped)
        for glob in globs:
            if glob.startswith("!"):
                skipped.append(glob[1:])
            else:
                only.append(glob)
                skipped.clear()
        return attrs.evolve(self, only=tuple(only), skipped=tuple(skipped))


@attrs.frozen
class Access:
    """One thing that a request does, to paths as the agent spells them.

    Attributes:
        kind: A `PermissionRequest.kind`.
        search: What it shows of the files in a folder, if anything.
        names_only: Whether it shows no file's text.
    """

    kind: str
    paths: tuple[str, ...] = ()
    search: Search | None = None
    names_only: bool = False


class Places:
    def __init__(self, settings: Settings) -> None:
        self._is_elsewhere = bool(settings.agent_workspace)
        self._ours = str(settings.workspace)
        self.workspace = posixpath.normpath(settings.agent_workspace or settings.workspace)
        self.home = "/~" if self._is_elsewhere else str(protected.home(settings))

    def absolute(self, path: str) -> str:
        if path.partition("/")[0] == "~" or (self._is_elsewhere and path.startswith("~")):
            return self.home + path[1:]
        return posixpath.join(self.workspace, path)

    def real(self, path: str) -> str:
        """Where a path of the agent's leads. Raises `ValueError` for one that no file can have."""
        path = self.absolute(path)
        if within(plain := posixpath.normpath(path), "/proc"):
            return plain  # Its links lead elsewhere for each process.
        if not self._is_elsewhere:
            return os.path.realpath(path)
        # The agent's disk is out of sight. Our copy of the workspace is the best guide to links.
        if local := self.local(path):
            real = os.path.realpath(local)
            path = self.theirs(real) if within(real, self._ours) else real
        return posixpath.normpath(path)

    def all_real(self, paths: Iterable[str]) -> tuple[str, ...]:
        """Some agents take out a `..` before they follow links, so both readings count."""
        readings = (each for path in paths for each in (path, posixpath.normpath(path)))
        return tuple(dict.fromkeys(map(self.real, dict.fromkeys(readings))))

    def is_inside(self, path: str) -> bool:
        return all(within(real, self.workspace) for real in self.all_real([path]))

    def local(self, path: str) -> str | None:
        """The same place on our disk, if there is one."""
        if not self._is_elsewhere:
            return path
        return self._ours + path[len(self.workspace) :] if within(path, self.workspace) else None

    def theirs(self, local: str) -> str:
        return self.workspace + local[len(self._ours) :] if within(local, self._ours) else local


def within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")
