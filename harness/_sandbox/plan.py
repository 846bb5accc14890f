"""Makes the description of what a process may touch, from the policy and the command."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from os.path import dirname, exists, isabs, isdir, isfile, join
from typing import Literal, TypeAlias

from .._transport.child import Command
from .._util import own_files
from .._util.aliases import StrPath
from .._values import protected
from .._values.errors import AgentUnavailable
from .._values.policy import Policy
from .._values.sandbox import Partition, Sandbox
from .._values.servers import StdioServer
from .._values.settings import Settings
from . import git, guarded, home, programs
from .reach import Access, Listed, Reach, entries, text_of, within

SEARCHED = re.compile(
    r"(PYTHON|NODE_|LD_LIBRARY_|CLASS|GEM_)PATH|VIRTUAL_ENV|SSL_CERT_DIR|JAVA_HOME"
)
_NOT_NAMING = ("HOME", "PATH", "TMPDIR", "PWD", "OLDPWD", "XDG_RUNTIME_DIR")

_Kept: TypeAlias = Literal["data", "file", "config"]
"""Which paths that a command names it keeps: all, or to read, any file or any but a store."""


class Plan:
    """Starts with what the settings give. `add` brings in what one command needs.

    `hides` is the back end's. Without it, a path is protected only where that does no harm, since
    no file can be added or replaced beside it: if that is so already, or if the workspace is
    read-only and the command is too `brief` to see it change.
    """

    def __init__(self, settings: Settings, *, hides: bool, brief: bool = False) -> None:
        self.reach = Reach()
        self._settings = settings
        self._hides = hides or (brief and not Policy.of(settings.permissions).may_change_files)
        self._policy = Policy.of(settings.permissions)
        self._workspace = str(settings.workspace)
        self._sandbox = settings.sandbox if isinstance(settings.sandbox, Sandbox) else Sandbox()
        self._named: set[str] = set()  # Granted by name, so that no pattern takes them back.
        self._its_own: set[str] = set()  # An unknown agent's dot-folders.
        self._homes = {os.path.expanduser("~"), os.path.abspath(protected.home(settings))}
        self._ours = [str(path) for path in protected.ours(settings)]
        self._partition = self._sandbox if isinstance(self._sandbox, Partition) else Partition()
        self._ours += map(os.path.realpath, self._partition.hidden)
        self.own = self._partition.own  # With one, nothing else that it finds may be changed.
        if self._workspace in self._ours:
            raise AgentUnavailable(
                f"the workspace {self._workspace} is where our own config or state is kept, which "
                "an agent must not reach: give state_dir a folder of its own"
            )
        self._stores: list[str] = []
        self._grant_by_policy()

    def add(self, command: Command) -> None:
        env = command.env
        self._home = os.path.abspath(
            self._partition.home or env.get("HOME") or os.path.expanduser("~")
        )
        self._homes.add(self._home)
        self._stores = self._credential_stores(env)
        self._too_wide = {
            self.reach.resolve(path) for path in (*self._homes, tempfile.gettempdir(), "/tmp")
        }
        for path in programs.SYSTEM:
            if exists(path):
                self.reach.grant(path, Access.READ)
        for each in map(self.reach.resolve, self._homes):
            is_given = any(within(each, path) for path in (self._workspace, *self._named))
            if each.startswith(("/opt/", "/usr/home/")) and not is_given:
                self.reach.limit(each, Access.NONE)
        for folder in dict.fromkeys(env.get("PATH", "").split(os.pathsep)):
            is_decoy = self._leads_out(folder) and not self.reach.resolve(folder).endswith("bin")
            if isabs(folder) and isdir(folder) and not is_decoy:
                self._lend(programs.on_path(os.path.normpath(folder)))
        self._lend([f"{self._home}/.local/lib"])  # For `pip install --user`.
        for name in (".venv", "venv"):
            self._lend(programs.virtual_environment(join(self._workspace, name)))
        self._lend(git.user_config(self._home, {} if self._partition.home else env))
        self._lend(git.repository(self._settings.workspace))
        self.reach.stand_ins |= git.stand_ins(self._settings.workspace)
        kept: _Kept = "file" if command.needs else "config" if self.own else "data"
        self._add_program(command.argv, env, str(command.cwd), kept)
        for server in self._settings.mcp_servers:
            if isinstance(server, StdioServer):
                its_env = {"PATH": env.get("PATH", os.defpath), **server.env}
                self._add_program(server.command, its_env, self._workspace, "data")
        if command.needs:
            self._add_needs(command.needs, env)
        elif not self.own:
            self._add_dot_folders(env)

    def finish(self) -> Reach:
        """Take back what must stay out of reach."""
        reach = self.reach
        if self._hides or self.workspace_holds_ours:
            for path, most in guarded.limits(self._settings):
                self._guard(path, most)
        for path in (*self._stores, *self._unknown_stores()):
            if path not in self._named and path.removesuffix("/.git") != self._workspace:
                reach.limit(path, Access.NONE)
        for path in self._ours:
            reach.limit(path, Access.NONE)
            reach.movable.discard(path)
        return reach

    @property
    def workspace_holds_ours(self) -> bool:
        return any(within(path, self._workspace) and exists(path) for path in self._ours)

    def our_missing_folders(self) -> list[str]:
        """The agent could make these itself, and what is not there cannot be hidden."""
        files = set(map(str, own_files.loaded()))
        return [
            path
            for path in self._ours
            if not (exists(path) or path in files) and self.reach.access(dirname(path))
        ]

    def _unknown_stores(self) -> list[str]:
        """Where an unknown agent may keep what is shared, if the workspace holds the home."""
        user = self._partition.home
        if not (user and within(real := os.path.realpath(user), self._workspace)):
            return []
        found = home.dot_folders(real)
        return [each for each in found if os.path.basename(each) not in home.RUNS_BY_ITSELF]

    def _guard(self, path: str, most: Access) -> None:
        real = self.reach.resolve(path)
        if real in self._named | self._its_own or self.reach.access(real) <= most:
            return
        if not (self._hides or any(within(each, dirname(real)) for each in self._ours)):
            return
        if real != path and within(self._workspace, real):
            return  # A link must not take the workspace away.
        self.reach.limit(real, most)
        if not real.startswith(f"{self._workspace}/."):  # Work moves these folders about.
            self.reach.movable.add(real)

    def _grant_by_policy(self) -> None:
        policy, reach = self._policy, self.reach
        self._grant(self._sandbox)
        self._grant(Sandbox(write=filter(None, [self.own])))
        by_path = [rule for rule in policy.allow if rule.path]
        for rule in by_path:
            self._grant_pattern(guarded.pattern(self._settings, rule), guarded.access_by(rule))
        rest = [rule for rule in policy.allow if not rule.path]
        if Policy(policy.base, allow=rest, deny=policy.deny).may_change_files:
            reach.grant(self._workspace, Access.WRITE)
        elif reach.access(self._workspace) < Access.WRITE:
            reach.grant(self._workspace, Access.READ)
            reach.limit(self._workspace, Access.READ)  # Whatever else names it.

    def _grant_pattern(self, pattern: str, access: Access) -> None:
        path = dirname(pattern.partition("*")[0]) if "*" in pattern else pattern
        if within(path, self._workspace):
            while not isdir(path):  # Files are made, and often replaced, through their folder.
                path = dirname(path)
            if self._leads_out(path):
                return
        elif not exists(path) and not any(within(each, dirname(path)) for each in self._homes):
            path = dirname(path)
        self.reach.grant(path, access)

    def _grant(self, paths: Sandbox) -> None:
        for access, group in ((Access.READ, paths.read), (Access.WRITE, paths.write)):
            self._named |= {self.reach.grant(path, access) for path in group}

    def _lend(
        self, paths: Iterable[StrPath], access: Access = Access.READ, *, is_given: bool = False
    ) -> None:
        """Grant what was found, unless it is too much. A given program may be beside our config."""
        for path in (os.fspath(each) for each in paths):
            if isabs(path) and exists(path) and not self._is_too_wide(path):
                real = self.reach.resolve(path)
                closed = self._stores if is_given and real == path else self._stores + self._ours
                if any(within(real, each) for each in closed) or self._is_in_own(path):
                    continue
                if isinstance(path, Listed):
                    self.reach.listed.add(real)
                else:
                    self.reach.grant(real, access)

    def _is_in_own(self, path: str) -> bool:
        """A link there may be a principal's, and must not carry a grant elsewhere."""
        return bool(self.own and within(os.path.normpath(path), str(self.own)))

    def _leads_out(self, path: str) -> bool:
        """A link in the workspace, which anyone may have made, must not carry a grant elsewhere."""
        is_inside = within(os.path.normpath(path), self._workspace)
        return is_inside and not within(self.reach.resolve(path), self._workspace)

    def _is_too_wide(self, path: str) -> bool:
        real = self.reach.resolve(path)
        kernel = any(within(each, top) for each in (path, real) for top in ("/proc", "/dev"))
        return kernel or any(within(folder, real) for folder in self._too_wide)

    def _add_program(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, kept: _Kept
    ) -> None:
        """A program, and the one that it starts if it is only a wrapper."""
        self._add_command(argv, env, cwd, kept)
        if found := shutil.which(argv[0], path=env.get("PATH")):
            real = os.path.realpath(found)
            in_dot_folder = real.startswith(f"{self._home}/.") and "/.local/bin/" not in real
            is_its_to_change = in_dot_folder or within(real, self._workspace)
            if not is_its_to_change and (inner := programs.wrapped(real, self._home)):
                self._add_command(inner, env, cwd, kept)

    def _add_command(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, kept: _Kept
    ) -> None:
        """A program, and the paths that its arguments and variables name."""
        search_path = env.get("PATH")
        for name in {argv[0], join(cwd, argv[0])} if "/" in argv[0] else argv[:1]:
            if found := shutil.which(name, path=search_path):
                self._lend(programs.program(os.path.abspath(found), search_path), is_given=True)
        caches = () if self.own else home.LAUNCHERS.get(home.launcher_name(argv[0]), ())
        self._lend((home.path(self._home, env, each) for each in caches), Access.WRITE)

        words = [word.partition("=")[2] if word[:1] == "-" else word for word in argv[1:]]
        named = [join(cwd, word) for word in words if "/" in word and kept != "file"]
        for variable, value in env.items():
            if SEARCHED.fullmatch(variable):
                self._lend(value.split(os.pathsep))
            elif variable not in _NOT_NAMING and isabs(value):
                named.append(value)
        for path in filterfalse(self._is_in_own, named):
            real = self.reach.resolve(path)
            if isfile(real) and (real.endswith(programs.SCRIPTS) or os.access(real, os.X_OK)):
                self._lend(programs.program(os.path.normpath(path), search_path), is_given=True)
            elif self._leads_out(path) or self._is_too_wide(path):
                continue
            elif kept == "data":
                self._add_data(path)
            elif isfile(path) and (kept == "file" or not _may_hold_conversations(path)):
                self._lend([path])

    def _add_data(self, path: str) -> None:
        real = self.reach.resolve(path)
        if any(within(real, top) for top in programs.SYSTEM if top != "/opt"):
            return
        if exists(real):
            self._named.add(self.reach.grant(real, Access.WRITE))
        # A file is made, and a database keeps its journal, in a folder. It must hold nothing else.
        folder, name = os.path.split(real)
        is_alone = not isdir(real) and all(each.name.startswith(name) for each in entries(folder))
        if is_alone and not within(folder, self._workspace):
            self._lend([folder], Access.WRITE)

    def _add_needs(self, needs: Sandbox, env: Mapping[str, str]) -> None:
        if self._partition.home:  # What it changes there would be shared.
            write = (
                p for p in needs.write if self._is_in_own(str(p)) or not within(str(p), self._home)
            )
            needs = Sandbox(read=needs.read, write=write)
        self._grant(needs)
        for folder in needs.read if self.own else needs.write:
            for link, access in home.linked_config(str(folder)):
                self._lend([link], access)
        # A login may be kept in the keyring.
        if bus := re.match(r"unix:path=([^,;]+)", env.get("DBUS_SESSION_BUS_ADDRESS", "")):
            self._lend([bus[1]])
        if sys.platform == "darwin" and needs.write and not self._settings.provider:
            self._lend([f"{self._home}/Library/Keychains"], Access.WRITE)

    def _add_dot_folders(self, env: Mapping[str, str]) -> None:
        for folder in home.dot_folders(self._home):
            self._lend([folder], Access.WRITE)
            self._its_own.add(self.reach.resolve(folder))
        for name in home.RUNS_BY_ITSELF:
            if exists(path := home.path(self._home, env, name)):
                self.reach.limit(path, Access.READ)

    def _credential_stores(self, env: Mapping[str, str]) -> list[str]:
        paths = {f"{each}/{name}" for each in self._homes for name in home.CREDENTIAL_STORES}
        paths |= {home.path(self._home, env, name) for name in home.CREDENTIAL_STORES}
        return [self.reach.resolve(path) for path in paths if os.access(path, os.F_OK)]


def _may_hold_conversations(file: str) -> bool:
    return file.endswith((".jsonl", ".ndjson", ".log")) or text_of(file, 13) == "SQLite format"
