"""Tells what `git status`, `diff`, `log`, `show` and `blame` would show, by asking git."""

import os
import posixpath
import re
from pathlib import Path

import attrs

from .._values import protected
from .._values.settings import Settings
from .access import Access, Places, Search
from .git import Git
from .shell import Step, Unreadable, Word, path_of
from .shell_reads import Effect, doubt_of
from .shell_words import matches, parse, paths

# Which commits and files are shown. These go on to our own run of git.
_CHOOSING = """
    -# -n= -S= -G= -M? -R -m -i -E -F --max-count= --skip= --since= --after= --until= --before=
    --author= --committer= --grep= --all --branches? --tags? --remotes? --merges --no-merges
    --first-parent --reverse --follow --topo-order --date-order --all-match --invert-grep
    --regexp-ignore-case --cached --staged --merge-base --diff-filter= --find-renames? --no-renames
    --cc
"""
_SUMMARIES = "-s --no-patch --stat? --shortstat --numstat --name-only --name-status --summary"
_PATCHES = "-p -u -U? -W --patch --unified? --word-diff? --function-context --check"
_LOOKS = """
    -w -b -z --oneline --graph --decorate? --no-decorate --pretty? --format? --date= --abbrev?
    --abbrev-commit --color? --no-color --no-ext-diff --no-textconv --ignore-all-space --minimal
    --ignore-space-change --ignore-blank-lines --patience --histogram --exit-code --no-prefix
"""
_HISTORY = f"{_CHOOSING} {_SUMMARIES} {_PATCHES} {_LOOKS}"
_OPTIONS = {
    "status": "-s -b -z -u? --short --branch --long --porcelain? --untracked-files? --ignored?",
    "blame": "-L= -e -l -n -p -s -t -w --date= --porcelain --line-porcelain --show-email",
    **dict.fromkeys(["diff", "log", "show"], _HISTORY),
}
_EXCLUDES = re.compile(r":([!^]|\(exclude\))")
_BLOB = re.compile(r"(?::[0-3]|(?:[^:{}]|\{[\w .-]*\})*):(?!/)(.*)", re.DOTALL)


async def effect(step: Step, places: Places, settings: Settings) -> Effect:
    """What a git command does, if it only inspects. Raises `Unreadable`."""
    words, moves = list(step.words[1:]), []
    while words and words[0] in ("--no-pager", "-P", "--no-optional-locks", "-C"):
        if words.pop(0) == "-C" and words and not words[0].is_pattern:
            moves.append(words.pop(0))
    if not words or (name := words.pop(0)) not in _OPTIONS:
        raise Unreadable(f"of git, only {', '.join(_OPTIONS)} are allowed, with no option before")
    for move in moves:
        folders = frozenset(path_of(move, each, places.home) for each in step.folders)
        step = attrs.evolve(step, folders=folders)
    arguments = parse(words, _OPTIONS[name])
    if doubt := doubt_of(f"git {name}", arguments):
        raise Unreadable(doubt)

    accesses = [Access("read", tuple(sorted(step.folders)), names_only=True)]
    if not all(map(places.is_inside, step.folders)):
        raise Unreadable("git would run outside the workspace")
    revisions = [] if name == "status" else arguments.operands[: arguments.before_dashes]
    blobs = [word for word in revisions if ":" in word and not _EXCLUDES.match(word)]
    if blobs and name != "show":
        raise Unreadable("REVISION:PATH is allowed only with `git show`")
    named = [word for word in arguments.operands if word not in blobs]
    if any(word.startswith(":") and not _EXCLUDES.match(word) for word in named):
        raise Unreadable("a path may not start with ':', except to exclude")
    accesses.append(Access("read", paths(named, step, places), names_only=name != "blame"))

    patches = arguments.has(f"{_PATCHES.replace('?', '')} -S -G -m --cc") or (
        name in ("diff", "show") and not arguments.has(_SUMMARIES.replace("?", ""))
    )
    choosing = {each.rstrip("=?") for each in _CHOOSING.split()}
    options = [
        part
        for option, value in arguments.options
        if option in choosing or option[1:].isdigit()
        for part in _spelt(option, value)
    ]
    for folder in sorted(set(map(places.real, step.folders))):
        git = Git(settings, Path(places.local(folder) or folder))
        if not (top := await git.top()):
            # Outside a repository, `git diff` compares any two files or folders.
            accesses.append(Access("search", paths(named, step, places), Search()))
            continue
        await git.check(top, with_submodules=name in ("status", "diff"))
        first = [
            e for word in revisions if word not in blobs for e in _expanded(word, folder, places)
        ]
        await git.check_are_commits(first)
        shown = [_path_in(word, folder, places.theirs(top)) for word in blobs]
        operands = [each for word in named for each in _expanded(word, folder, places)]
        if patches and (operands or not blobs):
            if arguments.before_dashes is not None:
                operands.insert(len(first), "--")
            changed = await git.changed(name, *options, *operands)
            shown += [posixpath.join(places.theirs(top), path) for path in changed]
        accesses.append(Access("read", tuple(p for p in shown if not _links_out(p, places))))
    return Effect(tuple(access for access in accesses if access.paths))


def _links_out(path: str, places: Places) -> bool:
    """Git shows where a link points, and not what is there."""
    folder, name = posixpath.split(path)
    is_link = os.path.islink(places.local(path) or "") and not protected.has_secret_name(name)
    return is_link and places.is_inside(folder) and not places.is_inside(path)


def _spelt(option: str, value: str | None) -> list[str]:
    if value is None:
        return [option]
    if option.startswith("--"):
        return [f"{option}={value}"]
    return [option + value] if value else [option, value]


def _expanded(word: Word, folder: str, places: Places) -> list[str]:
    plain = places.home + word[1:] if word.in_home else word
    found = [path.removeprefix(f"{folder}/") for path in matches(word, folder, places)]
    if any(":" in path for path in found):
        raise Unreadable(f"{word[:40]!r} matches a name that would be taken for REVISION:PATH")
    return found or [plain]


def _path_in(blob: Word, folder: str, top: str) -> str:
    """The path of `REVISION:PATH` or `:STAGE:PATH`."""
    found = _BLOB.fullmatch(blob)
    if not found or blob.is_pattern or re.search(r"[^/:]\.\.|\.\.[^/]", blob):
        raise Unreadable(f"{blob[:40]!r} does not name one file")
    path = found[1]
    return posixpath.join(folder if re.match(r"\.\.?/", path) else top, path)
