"""Asks git about a repository, without running anything that the repository chooses."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs
import trio

from .._sandbox import open_confined
from .._transport.child import Command
from .._values import protected
from .._values.errors import ConnectionLost, HarnessError
from .._values.limits import MIB
from .._values.sandbox import Sandbox
from .._values.settings import Settings
from .access import within
from .environment import environment
from .shell import Unreadable

_SECONDS = 20
_MOST_BYTES = MIB
_MOST_SUBMODULES = 100
_TOO_MUCH = "it would show too much to check: ask for fewer commits or files"
_NO_SUCH_COMMIT = re.compile("unknown revision|bad revision|does not have any commits")
_NO_HOOKS = ("-c", "core.hooksPath=/dev/null")

# What a repository's config can make these commands run, or read from anywhere.
_RUNS = re.compile(
    r"core\.(fsmonitor|pager|alternaterefscommand)|pager\.(status|diff|log|show|blame)|hook\..*"
    r"|diff\.(external|.*\.(command|textconv))|filter\..*\.(clean|smudge|process)|gpg\..*program"
    r"|merge\..*\.driver|blame\.ignorerevsfile"
)
_RUNS_TO_FETCH = re.compile(
    r"core\.(sshcommand|gitproxy|askpass)|remote\..*\.(uploadpack|vcs)|(credential|protocol)\..*"
)
_FETCHES = re.compile(r"extensions\.partialclone|remote\..*\.(promisor|partialclonefilter)")
_HARMLESS = re.compile(r"|true|false|cat|less|git-lfs (filter-process|(clean|smudge) -- %f)")


@attrs.frozen
class Git:
    _settings: Settings
    _folder: Path

    async def top(self) -> str | None:
        """The top of the work tree, or None outside any repository."""
        found = protected.repository(self._folder)
        top, complaint = await self._run("rev-parse", "--show-toplevel")
        if not found and "not a git repository" in complaint:
            return None
        # Any folder of files can pass for a repository, with a config of the agent's writing.
        if not found or top.removesuffix("\n") != str(found[0]):
            raise Unreadable("git does not take this folder for part of a plain work tree")
        git, _ = await self._run("rev-parse", "--absolute-git-dir")
        if os.path.realpath(git.removesuffix("\n")) != str(found[1][0]):
            raise Unreadable("git does not take this folder for part of a plain work tree")
        return str(found[0])

    async def check(self, top: str, *, with_submodules: bool) -> None:
        """Refuse a repository that would have git run a program of its choosing."""
        tops = [] if self._settings.trust_workspace else [Path(top)]
        for folder in tops:  # It grows by each one's submodules.
            git = Git(self._settings, folder)
            if cause := await git._runs():
                raise Unreadable(
                    f"the repository's {cause} could make git run a program, and the workspace "
                    "is not trusted"
                )
            if with_submodules:
                index, _ = await git._run("ls-files", "--stage", "-z")
                links = re.findall(r"(?:^|\0)160000 \w+ \d\t([^\0]+)", index)
                tops += [folder / each for each in links if (folder / each / ".git").exists()]
            if len(tops) > _MOST_SUBMODULES:
                raise Unreadable(f"the repository has over {_MOST_SUBMODULES} submodules")

    async def _runs(self) -> str | None:
        listing, complaint = await self._run("config", "--list", "--show-scope", "-z")
        if complaint:
            return "config"
        fields = listing.split("\0")
        entries = [
            (scope, *entry.partition("\n")[::2])
            for scope, entry in zip(fields[::2], fields[1::2], strict=False)
            if scope != "command"
        ]
        fetches = any(_FETCHES.fullmatch(key) for _, key, _ in entries)
        for scope, key, value in entries:
            runs = _RUNS.fullmatch(key) or (fetches and _RUNS_TO_FETCH.fullmatch(key))
            if runs and scope in ("local", "worktree") and not _HARMLESS.fullmatch(value):
                return key[:80]
        # Even `git status` writes the index, and then runs this.
        hook = "post-index-change"
        path, _ = await self._run("rev-parse", "--git-path", f"hooks/{hook}", hooks=True)
        return f"hook {hook}" if (self._folder / path.removesuffix("\n")).exists() else None

    async def check_are_commits(self, words: Iterable[str]) -> None:
        """A file's text has a name of its own, which says nothing of its path."""
        ends = [end.lstrip("^") for word in words for end in re.split(r"\.\.\.?", word) if end]
        if ends:
            asked = "".join(f"{end}^{{}}\n" for end in ends)
            kinds, _ = await self._run("cat-file", "--batch-check=%(objecttype)", stdin=asked)
            if {"blob", "tree"} & set(kinds.splitlines()):
                raise Unreadable("name a commit or REVISION:PATH, and not a blob or a tree")

    async def changed(self, name: str, *arguments: str) -> list[str]:
        """The files whose changes a command would show, from the top of the work tree."""
        plain = ["--name-status", "-z", "--no-relative", "--no-ext-diff", "--no-textconv"]
        plain += [] if name == "diff" else ["--format=", "--no-show-signature"]
        plain += ["--ignore-submodules"]
        listing = await self._run_confined(name, *plain, *arguments)
        found, fields = [], iter(listing.split("\0"))
        for status in filter(None, fields):
            is_pair = re.search(r"[RC]\d+\Z", status)
            found += [next(fields, "") for _ in range(2 if is_pair else 1)]
        return list(dict.fromkeys(found))

    async def _run(self, *arguments: str, stdin: str = "", hooks: bool = False) -> tuple[str, str]:
        """The output of a command that runs no other program, and its complaint if it fails."""
        command = self._command(*([] if hooks else _NO_HOOKS), *arguments)
        with _in_time():
            done = await trio.run_process(
                command.argv,
                env=command.env,
                cwd=command.cwd,
                stdin=os.fsencode(stdin),
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
        complaint = os.fsdecode(done.stderr or b"failed") if done.returncode else ""
        return os.fsdecode(done.stdout), complaint

    async def _run_confined(self, *arguments: str) -> str:
        """For a command that runs filters: the agent may have named one since the check."""
        lines: list[bytes] = []
        size, problem, command = 0, _TOO_MUCH, self._command(*_NO_HOOKS, *arguments)
        with _in_time():
            async with open_confined(command, self._settings, str) as link:
                try:
                    while size <= _MOST_BYTES:
                        lines += (more := await link.receive())
                        size += sum(map(len, more))
                except ConnectionLost as end:
                    if end.exit_status == 0 or _NO_SUCH_COMMIT.search(end.stderr):
                        return os.fsdecode(b"\n".join(lines))
                    problem = f"git cannot tell which files it would show: {end.stderr[-200:]}"
        raise Unreadable(problem)

    def _command(self, *arguments: str) -> Command:
        env = environment(self._settings)
        workspace = str(self._settings.workspace)
        folders = filter(os.path.isabs, env.get("PATH", os.defpath).split(os.pathsep))
        env |= {
            "PATH": os.pathsep.join(each for each in folders if not within(each, workspace)),
            "LC_ALL": "C",
            "GIT_OPTIONAL_LOCKS": "0",
            "GIT_ALLOW_PROTOCOL": "none",
        }
        argv = ["git", "-c", "core.fsmonitor=false", *map(str, arguments)]
        return Command(argv, env, self._folder, Sandbox())


@contextmanager
def _in_time() -> Iterator[None]:
    try:
        with trio.fail_after(_SECONDS):
            yield
    except trio.TooSlowError:
        raise Unreadable(_TOO_MUCH) from None
    except (OSError, HarnessError) as error:
        raise Unreadable(f"git cannot be run there ({error})") from None
