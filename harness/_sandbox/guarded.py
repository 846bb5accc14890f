"""Finds what the policy keeps from an agent inside its workspace."""

import fnmatch
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from .._values import protected
from .._values.policy import CHANGING, Policy, Rule
from .._values.settings import Settings
from .reach import Access, entries, within

# A start must stay quick, so a large workspace is searched only near its top.
MOST_ENTRIES = 1000
_NOT_SEARCHED = re.compile(r"node_modules|__pycache__|\.?venv|\.(git|tox|nox|\w+_cache)")
_RUN_BY_GIT = ("hooks", "config", "config.worktree", "commondir")
_OF_THE_SYSTEM = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/ssl/private")


def limits(settings: Settings) -> Iterator[tuple[str, Access]]:
    """Each path that no rule opens, and the most that may be done with it."""
    policy = Policy.of(settings.permissions)
    denied = [
        (pattern(settings, rule), Access.NONE if rule.covers("read") else Access.READ)
        for rule in policy.deny
        if rule.path and not rule.tool and (rule.covers("read") or rule.covers("edit"))
    ]
    yield from ((path, most) for path, most in denied if "*" not in path)
    guarded = []
    for entry in _near_the_top(str(settings.workspace)):
        for wanted, most in denied:
            if "*" in wanted and _fits(entry.path, wanted):
                yield entry.path, most
        if not policy.guards_paths:
            continue
        if protected.is_secret(entry.path):
            guarded.append((entry.path, Access.NONE))
        elif protected.has_self_running_name(entry.name):
            guarded.append((entry.path, Access.READ))
    if policy.guards_paths:
        guarded += [(path, Access.NONE) for path in _OF_THE_SYSTEM if os.access(path, os.R_OK)]
        if policy.may_change_files:
            guarded += [(path, Access.READ) for path in _self_running(settings)]
    for path, most in guarded:
        if policy.may_run_programs and os.path.isfile(f"{path}/HEAD"):  # So that git can commit.
            yield from ((part, most) for part in _run_by_git(Path(path)))
        else:
            yield path, max([most, *_opened(settings, path)])


def pattern(settings: Settings, rule: Rule) -> str:
    """A rule's path, made absolute."""
    path = rule.path or ""
    if path.partition("/")[0] == "~":
        path = f"{protected.home(settings)}{path[1:]}"
    return os.path.normpath(os.path.join(settings.workspace, path))


def access_by(rule: Rule) -> Access:
    """What an allowing rule needs of its path."""
    if any(map(rule.covers, CHANGING)):
        return Access.WRITE
    return Access.READ if rule.covers("read") or rule.covers("search") else Access.NONE


def _opened(settings: Settings, path: str) -> Iterator[Access]:
    """By the rules that name this very path or something in it, and not just its folder."""
    for rule in Policy.of(settings.permissions).allow:
        wanted = pattern(settings, rule)
        names_it = os.path.basename(wanted).strip("*") and _fits(path, wanted)
        if rule.path and (names_it or within(wanted, path)):
            yield access_by(rule)


def _fits(path: str, wanted: str) -> bool:
    return fnmatch.fnmatchcase(path, wanted.replace("[", "[[]").replace("?", "[?]"))


def _self_running(settings: Settings) -> Iterator[str]:
    workspace = settings.workspace
    yield from map(str, protected.run_by_git(settings, workspace))
    yield from (f"{workspace}/{n}" for n in protected.self_running_patterns if "*" not in n)
    if protected.home(settings).resolve().is_relative_to(workspace):
        yield from map(str, protected.self_running(settings))


def _run_by_git(folder: Path) -> Iterator[str]:
    for each in (folder, *folder.glob("modules/*"), *folder.glob("worktrees/*")):
        yield from (str(each / name) for name in _RUN_BY_GIT)


def _near_the_top(workspace: str) -> Iterator[os.DirEntry[str]]:
    folders, seen = deque([workspace]), 0
    while folders and seen < MOST_ENTRIES:
        found = entries(folders.popleft())
        for entry in found[: MOST_ENTRIES - seen] if seen else found:
            yield entry
            if entry.is_dir(follow_symlinks=False) and not _NOT_SEARCHED.fullmatch(entry.name):
                folders.append(entry.path)
        seen += len(found)
