"""Finds the protected paths that an access would reach."""

import functools
import os
import posixpath
from collections.abc import Callable
from pathlib import Path

import trio

from .._values import protected
from .._values.policy import CHANGING, Policy, Rule
from .._values.settings import Settings
from . import searches
from .access import Access, Places, within
from .rules import covers_path, kind_fits

# To refuse a search tells that it would have matched. A few such answers spell out no secret.
_HINTS = 3


class Guard:
    """Each method returns why an access is refused, or "" if it is not."""

    def __init__(self, settings: Settings, places: Places) -> None:
        self._settings = settings
        self._places = places
        self._hints = 0

    async def of_ours(self, access: Access) -> str:
        reason = "{} holds the client's own config or state, which no policy opens"
        workspace, ours = str(self._settings.workspace), protected.ours(self._settings)
        store = getattr(self._settings.sandbox, "own", None)  # A principal's is among our state.
        for path in self._local(access):
            for own in () if store and within(path, os.path.realpath(store)) else map(str, ours):
                if within(path, workspace) and within(os.path.dirname(workspace), own):
                    continue  # The application keeps its workspaces beside our state.
                if within(path.casefold(), own.casefold()):
                    return reason.format(own)
                if within(own, path) and access.kind in ("delete", "move") and os.path.exists(own):
                    return reason.format(own)
                if within(own, path) and (file := await self._shown(access, path, own, bool)):
                    return _narrow(file)
        return ""

    async def of_secrets(self, access: Access) -> str:
        if access.names_only:
            return ""
        kind = access.kind if access.kind in CHANGING else "read"

        def is_closed(path: str) -> bool:
            return protected.is_secret(path) and not is_named(path)

        def is_named(path: str) -> bool:
            theirs = self._places.theirs(path)
            return self._is_named(
                path, kind, lambda each: _names_a_secret(each) or self._places.real(each) == theirs
            )

        for path in self._local(access):
            if kind == "edit" and not os.path.lexists(path):
                continue  # A new file shows nothing, but an edit shows the text around it.
            if is_closed(path) or (protected.starts_as_a_key(path) and not is_named(path)):
                return f"{path} may hold secrets, and no rule names it"
            if os.path.isdir(path) and (file := await self._shown(access, path, path, is_closed)):
                return _narrow(file)
        return ""

    async def of_self_running(self, access: Access) -> str:
        if access.kind not in CHANGING:
            return ""
        workspace = str(self._settings.workspace)
        listed = set(map(str, protected.self_running(self._settings)))

        @functools.cache
        def roots_for(folder: Path) -> list[str]:
            nested = map(os.path.realpath, protected.run_by_git(self._settings, folder))
            return [root for root in listed.union(nested) if not within(workspace, root)]

        for path in self._local(access):
            await trio.lowlevel.checkpoint()
            roots = roots_for(Path(path).parent)
            reached = [root for root in roots if within(path.casefold(), root.casefold())]
            if access.kind != "edit":
                reached += [root for root in roots if within(root, path) and os.path.lexists(root)]
            names = functools.partial(self._names_self_running, reached)
            below = os.path.relpath(path, os.path.commonpath([path, workspace]))
            if (reached or _has_self_running_part(below)) and not self._is_named(
                path, access.kind, names
            ):
                return f"what is in {path} could run by itself later, and no rule names it"
        return ""

    def _names_self_running(self, roots: list[str], pattern: str) -> bool:
        real = self._places.real(pattern)
        below = os.path.relpath(real, os.path.commonpath([real, self._places.workspace]))
        local = self._places.local(real) or real
        return _has_self_running_part(below) or any(within(local, root) for root in roots)

    def _local(self, access: Access) -> list[str]:
        """Its paths on our disk, both as they are spelt and where they lead."""
        spelt = (posixpath.normpath(self._places.absolute(path)) for path in access.paths)
        both = dict.fromkeys([*spelt, *self._places.all_real(access.paths)])
        return [local for path in both if (local := self._places.local(path))]

    def _is_named(self, path: str, kind: str, names: Callable[[str], bool]) -> bool:
        def opens(rule: Rule) -> bool:
            if not (rule.path and kind_fits(rule, kind, widely=True) and names(rule.path)):
                return False
            # A rule that names a link names what it leads to.
            theirs = self._places.theirs(path)
            return covers_path(rule, theirs, self._places) or self._places.real(rule.path) == theirs

        return any(map(opens, Policy.of(self._settings.permissions).allow))

    async def _shown(
        self, access: Access, folder: str, start: str, is_closed: Callable[[str], bool]
    ) -> str | None:
        """A closed file, at or under `start`, whose text a search of `folder` could show."""
        if not (search := access.search):
            return None
        unvisited, files = [start], [start] if os.path.isfile(start) else []
        while unvisited:
            await trio.lowlevel.checkpoint()
            folders, more = _entries(unvisited.pop())
            unvisited += folders
            for file in filter(is_closed, files + more):
                if searches.looks_in(search, folder, file):
                    if self._hints == _HINTS:
                        return file
                    if searches.could_match(search, file):
                        self._hints += 1
                        return file
            files = []
        return None


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """Its folders and its files. A search follows no link that it finds on its way."""
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.is_symlink()]
    except OSError:
        return [], []
    folders = [entry.path for entry in entries if entry.is_dir() and entry.name != ".git"]
    return folders, [entry.path for entry in entries if entry.is_file()]


def _narrow(file: str) -> str:
    return (
        f"the search could show text of {file}, which is protected: search a folder that does "
        "not hold it, or limit the search to other files, such as with the glob '*.py'"
    )


def _names_a_secret(pattern: str) -> bool:
    name = posixpath.basename(pattern)
    spellings = (name.replace("*", ""), name.replace("*", "x"))
    return any(protected.has_secret_name(n) or protected.has_key_name(n) for n in spellings)


def _has_self_running_part(path: str) -> bool:
    return any(protected.has_self_running_name(part.strip("*")) for part in path.split("/"))
