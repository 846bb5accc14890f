"""Codex's folder, and the one that stands in for it so that the user's allow rules do not count.

No setting turns those rules off, and a command that one allows would run unasked. The stand-in
holds links to all else. It is never removed, because Codex stores its conversations' paths.
A principal's own store is a stand-in too, with links to the config alone, and a copy of the login.
"""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

import attrs

from .._util.aliases import Json
from .._values.errors import AgentUnavailable
from . import stand_in, stores
from .launch import files_named, text_of

LOGINS = ("auth.json", ".credentials.json")
_STAND_IN = "acp-harness"
_STORE = ("sessions", "archived_sessions", "thread-writer-locks")
_INDEX = ("session_index.jsonl", "session_index.jsonl.lock")
_PRIVATE = ("config.toml", "history.jsonl", "shell_snapshots", "memories", "log")
_LENT = ("*.toml", "*.md", ".env", "hooks*", "skills", "prompts", "agents", "plugins")
_RULE = re.compile(r"prefix_rule\s*\(")
_STRICT_RULE = re.compile(r"""decision\s*=\s*["'](prompt|forbidden)["']""")
_UNLESS_IT_ALLOWS = """\
def unless_it_allows(pattern, decision = "allow", **more):
    if decision != "allow":
        prefix_rule(pattern = pattern, decision = decision, **more)
"""


@attrs.frozen
class UserFolder:
    """The user's own `CODEX_HOME`, which holds their login and their conversations."""

    path: Path
    home: Path
    own: Path | None = None  # A principal's store, which is then Codex's folder.

    @property
    def skills(self) -> list[Path]:
        """The folders of the user's skills, and those that a link among them leads to."""
        folders = [self.path / "skills", self.home / ".agents/skills"]
        linked = (path.parent for each in folders for path in each.glob("*/SKILL.md"))
        return [*filter(Path.exists, folders), *filter(Path.is_symlink, linked)]

    @property
    def can_be_replaced(self) -> bool:
        """A keyring files the login under the folder's path."""
        store = config_in(self.path).get("cli_auth_credentials_store")
        return store != "keyring" and (store != "auto" or (self.path / "auth.json").exists())

    @property
    def conversations(self) -> list[Path]:
        return [self.path / name for name in (*_STORE, *_INDEX)]

    def private_patterns(self) -> list[str]:
        """Its logins and conversations, and the config that may hold keys."""
        if self.own:  # The rest is not there.
            files = (self.own / name for name in (*LOGINS, "config.toml"))
            return [str(path.resolve()) for path in files if path.exists()]
        paths = (self.path / name for name in (*LOGINS, *_STORE, *_INDEX, *_PRIVATE))
        return [*(str(path.resolve()) for path in paths if path.exists()), f"{self.path}/*.sqlite*"]

    def stand_in(self) -> Path:
        ours = self.path / _STAND_IN
        ours.mkdir(exist_ok=True)
        for name in (*_STORE, "skills"):
            (self.path / name).mkdir(0o700, exist_ok=True)
        for name in _INDEX:
            if not (self.path / name).exists():
                (self.path / name).touch(0o600)
        names = {each.name for each in self.path.iterdir() if ".sqlite" not in each.name}
        names -= {_STAND_IN, "rules", "tmp"}
        self._link(ours, names)
        return ours

    def logins(self, *, with_account: bool) -> list[str]:
        """Those to copy for a principal."""
        if with_account and not self.can_be_replaced:
            raise AgentUnavailable(
                "a principal's own store cannot use a Codex login that is in the keyring: log in "
                "with cli_auth_credentials_store = 'file', or give a Provider with a key"
            )
        return [name for name in LOGINS if with_account or name != "auth.json"]

    def lend(self, own: Path) -> list[Path]:
        """Link the config into a principal's store. Returns what may be read."""
        config = config_in(self.path)
        values = [value for key, value in config.items() if key.endswith(("_file", "_json"))]
        named = files_named(values, self.home, self.path)
        lent = [path for pattern in _LENT for path in self.path.glob(pattern)]
        lent += [path for path in named if path.parent == self.path]
        self._link(own, {path.name for path in lent})
        return [*lent, *named]

    def _link(self, ours: Path, names: set[str]) -> None:
        stand_in.carry_back(self.path, ours, names & {*LOGINS})  # From a process that was killed.
        for path in (ours / name for name in {*names, "config.toml"}):
            if path.is_file() and not path.is_symlink():
                path.unlink(missing_ok=True)
        rules = stores.place_in(ours, "rules/any").parent
        stand_in.link(self.path, ours, names)
        theirs = {path.name: path for path in _rule_files(self.path)}
        for name, path in theirs.items():
            text = re.sub(r"\bprefix_rule\b", "unless_it_allows", text_of(path))
            stand_in.replace(rules / name, (_UNLESS_IT_ALLOWS + text).encode())
        for path in _rule_files(ours):
            if path.name not in theirs:
                path.unlink(missing_ok=True)


def config_in(folder: Path) -> Json:
    path = folder / "config.toml"
    try:
        return tomllib.loads(text_of(path))
    except ValueError as error:
        raise AgentUnavailable(f"{path} is not valid TOML: {error}") from None


def refuse_allow_rules(folders: Iterable[Path], way_out: str = "") -> None:
    """For the folders that nothing can stand in for."""
    for path in (path for folder in folders for path in _rule_files(folder)):
        for rule in _RULE.split(re.sub(r"(?m)^\s*#.*", "", text_of(path)))[1:]:
            if not _STRICT_RULE.search(rule):  # A rule with no decision allows.
                raise AgentUnavailable(
                    f"{path} lets Codex run commands unasked ({' '.join(rule.split()):.80}): "
                    f"remove its allow rules, {way_out}or set permissions='allow-all'"
                )


def _rule_files(folder: Path) -> list[Path]:
    return list(filter(Path.is_file, folder.glob("rules/*.rules")))
