"""A home of ours that stands in for the user's, for an agent that takes settings from files."""

import fcntl
import json
import os
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path

import attrs
import trio

from .. import _sandbox
from .._host.judge import permits
from .._util.groups import open_service_nursery
from .._values.policy import PermissionRequest, Policy, Rule
from .._values.settings import Settings

_LOOK_SECONDS = 2


def link(theirs: Path, ours: Path, names: Iterable[str]) -> None:
    """Another process may be making the same links."""
    for name in names:
        with suppress(FileExistsError):
            (ours / name).symlink_to(theirs / name)


def keep_private(folder: Path) -> None:
    """Make a folder, or close one that is there to all but its owner."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if (status := folder.stat()).st_mode & 0o077 and status.st_uid == os.getuid():
        folder.chmod(0o700)


def replace(path: Path, content: bytes) -> None:
    """Write a file in one step, for its owner alone."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def carry_back(theirs: Path, ours: Path, names: Iterable[str]) -> None:
    """A token that is saved by a rename takes the place of our link. Give it to the user."""
    for name in names:
        saved, login = ours / name, Path(os.path.realpath(theirs / name))
        with suppress(FileNotFoundError):  # Another process was quicker.
            if saved.is_file() and not saved.is_symlink():
                # A user who has since logged out, or in, stays so.
                if login.exists() and saved.stat().st_mtime_ns >= login.stat().st_mtime_ns:
                    replace(login, saved.read_bytes())
                saved.unlink()
                link(theirs, ours, [name])


def carrying_back(
    theirs: Path, ours: Path, names: Sequence[str]
) -> AbstractAsyncContextManager[None]:
    return _repeating(lambda: carry_back(theirs, ours, names)) if names else nullcontext()


@asynccontextmanager
async def keeping_copies(theirs: Path, ours: Path, names: Sequence[str]) -> AsyncIterator[None]:
    """For an agent that saves a login beside the real file, in a folder that it must not reach.

    The newer of the two replaces the other. The last process to end removes the copies.
    """

    def level() -> None:
        for name in names:
            login, copy = Path(os.path.realpath(theirs / name)), ours / name
            if not login.exists() or copy.is_symlink():
                copy.unlink(missing_ok=True)
            with suppress(OSError, ValueError):  # The user has logged out, or one is half written.
                times = {each: each.stat().st_mtime_ns for each in (login, copy) if each.is_file()}
                newer = max(times, key=times.__getitem__)
                if times.get(login) != times.get(copy) and json.loads(text := newer.read_bytes()):
                    replace(older := copy if newer == login else login, text)
                    os.utime(older, ns=(times[newer], times[newer]))

    users = os.open(ours, os.O_RDONLY)
    try:
        with suppress(BlockingIOError):
            fcntl.flock(users, fcntl.LOCK_SH | fcntl.LOCK_NB)
        level()
        async with _repeating(level):
            yield
    finally:
        with suppress(OSError):
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in names:
                (ours / name).unlink(missing_ok=True)
        os.close(users)


@asynccontextmanager
async def _repeating(step: Callable[[], None]) -> AsyncIterator[None]:
    async def watch() -> None:
        while True:
            step()
            await trio.sleep(_LOOK_SECONDS)

    try:
        async with open_service_nursery() as nursery:
            nursery.start_soon(watch)
            yield
    finally:
        step()


async def only_reads(settings: Settings, request: PermissionRequest, own: Iterable[Path]) -> bool:
    """Whether a preset would allow a request, if it also let the agent read these folders."""
    policy = Policy.of(settings.permissions)
    allow = [Rule(kind="read", path=folder.resolve()) for folder in own]
    wider = Policy(allow=allow, deny=[*policy.deny, Rule(kind="search")])
    return policy.guards_paths and await permits(attrs.evolve(settings, permissions=wider), request)


def guards_its_config(settings: Settings) -> bool:
    """Whether a command could otherwise change the agent's config, and so what the user runs."""
    policy = Policy.of(settings.permissions)
    return policy.guards_paths and policy.may_run_programs and bool(_sandbox.backend(settings))


def python_line(script: str, *arguments: str) -> str:
    """The shell line that runs one of the scripts beside this file, which import none of ours."""
    path = str(Path(__file__).with_name(script))
    return f'{shlex.join([_python(), "-I", "-S", path, *arguments])} "$@"'


def python_needs(script: str) -> list[Path]:
    return [Path(sys.base_prefix), Path(_python()), Path(__file__).with_name(script)]


def write_program(path: Path, *lines: str) -> None:
    path.write_bytes(os.fsencode("\n".join(["#!/bin/sh", *lines, ""])))
    path.chmod(0o700)


def _python() -> str:
    return os.path.realpath(sys.executable)
