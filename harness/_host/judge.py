"""Decides whether the `permissions` setting allows a request. What is unclear is refused."""

import fnmatch
import os
import posixpath
from collections.abc import Iterable

import trio

from .._values.policy import CHANGING, READING, PermissionRequest, Policy, Rule, plain_words
from .._values.servers import TOOLS_SERVER
from .._values.settings import Settings


class Judge:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._policy = Policy.of(settings.permissions)
        self._workspace = posixpath.normpath(settings.agent_workspace or settings.workspace)

    def real_paths(self, paths: Iterable[str]) -> tuple[str, ...]:
        """Some agents take out a `..` before they follow links, so both readings count."""
        readings = (each for path in paths for each in (path, posixpath.normpath(path)))
        return tuple(dict.fromkeys(map(self.real_path, readings)))

    def real_path(self, path: str) -> str:
        """Where a path of the agent's leads. Raises `ValueError` for one that no file can have."""
        if not self._settings.agent_workspace:
            if path.partition("/")[0] == "~":
                path = self._settings.env.get("HOME", os.path.expanduser("~")) + path[1:]
            return os.path.realpath(os.path.join(self._workspace, path))
        # The agent's disk is out of sight. Our copy of the workspace is the best guide to links.
        path = "/" + path if path.startswith("~") else posixpath.join(self._workspace, path)
        if _within(path, self._workspace):
            ours = str(self._settings.workspace)
            real = os.path.realpath(f"{ours}/{path[len(self._workspace) :]}")
            path = f"{self._workspace}/{real[len(ours) :]}" if _within(real, ours) else real
        return posixpath.normpath(path)

    async def allows(self, request: PermissionRequest) -> bool:
        policy = self._policy
        if any(self._denies(rule, request) for rule in policy.deny):
            return False
        if self._settings.tools and request.server == TOOLS_SERVER:
            return True
        if any(self._grants(rule, request) for rule in policy.allow):
            return True
        if callable(policy.base):
            return await policy.base(request) is True
        if policy.base == "allow-all":
            return True
        if not request.paths or not all(_within(path, self._workspace) for path in request.paths):
            return False
        if policy.base == "edit" and request.kind in CHANGING:
            return not self._changes_git(request)
        return request.kind in READING

    def _changes_git(self, request: PermissionRequest) -> bool:
        """Git runs what its hooks and its config name, and agents run git unasked."""
        paths = (path.removeprefix(self._workspace).casefold() for path in request.paths)
        return request.kind in CHANGING and any(".git" in path.split("/") for path in paths)

    def _grants(self, rule: Rule, request: PermissionRequest) -> bool:
        if not _names_fit(rule, request):
            return False
        if rule.command:
            prefix = plain_words(rule.command) or []
            return (plain_words(request.command or "") or [])[: len(prefix)] == prefix
        if rule.path:
            if ".git" not in rule.path and self._changes_git(request):
                return False
            # A link in the workspace must not carry a grant somewhere else.
            in_workspace = not rule.path.startswith(("/", "~", ".."))
            plain = posixpath.normpath(posixpath.join(self._workspace, rule.path))
            pattern = plain if in_workspace else self.real_path(rule.path)
            return bool(request.paths) and all(_fits(path, pattern) for path in request.paths)
        return True

    def _denies(self, rule: Rule, request: PermissionRequest) -> bool:
        if not _names_fit(rule, request, widely=True):
            return False
        if rule.command:
            words = plain_words(request.command) if request.command else None
            if words is None:
                return request.kind == "execute"
            # In order, anywhere: `git -C . push` and `sh -c '/bin/git push'` are `git push` too.
            rest = map(posixpath.basename, " ".join(words).split())
            return all(posixpath.basename(word) in rest for word in plain_words(rule.command) or ())
        if rule.path:
            if not request.paths:
                return request.kind in READING + CHANGING
            pattern = self.real_path(rule.path).casefold()  # As macOS does.
            fixed = posixpath.dirname(pattern.partition("*")[0]) if "*" in pattern else pattern
            takes_folders = request.kind in ("search", "delete", "move")
            return any(
                _fits(path, pattern)
                or (takes_folders and _within(fixed, path))
                or (takes_folders and "*" in pattern and _within(path, fixed))
                for path in map(str.casefold, request.paths)
            )
        return True


async def permits(settings: Settings, request: PermissionRequest) -> bool:
    """Whether the `permissions` of these settings allow a request.

    With this, a callback can put to a person only what a stricter policy would refuse.
    """
    await trio.lowlevel.checkpoint()
    return await Judge(settings).allows(request)


def _names_fit(rule: Rule, request: PermissionRequest, *, widely: bool = False) -> bool:
    # To deny reading is to deny a search that shows the text, and likewise for editing.
    kinds = {"read": READING, "edit": CHANGING}.get(rule.kind or "", ()) if widely else ()
    return (
        (rule.kind in (None, request.kind) or request.kind in kinds)
        and rule.tool in (None, request.name)
        and rule.server in (None, request.server)
    )


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _fits(path: str, pattern: str) -> bool:
    only_stars = pattern.rstrip("/").replace("[", "[[]").replace("?", "[?]")
    return fnmatch.fnmatchcase(f"{path}/", f"{only_stars}/*")
