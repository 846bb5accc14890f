"""What git needs from outside the workspace."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from .._util.aliases import StrPath
from .._values import protected
from .git_index import unchanged_outside
from .reach import Listed, text_of

_ON_THE_WAY = (".gitignore", ".gitattributes", "AGENTS.md", "CLAUDE.md", "GEMINI.md")
_NAMES_A_FILE = re.compile(r'(?im)^\s*(?:path|excludesfile|attributesfile)\s*=\s*"?([^"#;\r\n]+)')
_MOST_CONFIGS = 32


def repository(workspace: Path) -> Iterator[StrPath]:
    """The git folders of the workspace's repository, and the files above it that bear on it."""
    if not (found := protected.repository(workspace)):
        return
    top, folders = found
    if _belong_to(top, folders):
        yield top / ".git"
        yield from folders
    for folder in workspace.parents:
        if folder.is_relative_to(top):
            yield Listed(folder)
            yield from (folder / name for name in _ON_THE_WAY if not (folder / name).is_symlink())


def stand_ins(workspace: Path) -> dict[str, Callable[[], bytes | None]]:
    top, folders = protected.repository(workspace) or (workspace, [])
    if top == workspace or not _belong_to(top, folders):
        return {}
    index, inside = folders[0] / "index", os.fsencode(f"{workspace.relative_to(top)}/")
    return {str(index): partial(unchanged_outside, index, folders[-1], inside)}


def user_config(home: str, env: Mapping[str, str]) -> Iterator[str]:
    folder = os.path.join(env.get("XDG_CONFIG_HOME") or f"{home}/.config", "git")
    files = [f"{home}/.gitconfig", *(f"{folder}/{n}" for n in ("config", "ignore", "attributes"))]
    for file in files:  # It grows by what each includes.
        yield file
        for named in _NAMES_A_FILE.findall(text_of(file)):
            path = re.sub("^~(?=/)", lambda _: home, named.strip())
            path = os.path.join(os.path.dirname(file), path)
            if len(files) < _MOST_CONFIGS and os.path.isfile(path):
                files.append(path)


def _belong_to(top: Path, folders: list[Path]) -> bool:
    """An agent can write a `.git` that points anywhere, so the other end has to agree."""
    own, common = folders[0], folders[-1]
    if own == top / ".git":
        return own == common
    if own.is_relative_to(top):
        return common.is_relative_to(top)
    if back := text_of(own / "gitdir").strip():  # A linked work tree.
        return os.path.realpath(own / back) == str(top / ".git") and common == own.parent.parent
    tree = re.search(r"(?m)^\s*worktree = (.*)", text_of(own / "config"))  # A submodule.
    return bool(tree and own == common and os.path.realpath(own / tree[1]) == str(top))
