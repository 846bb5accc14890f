"""Session names that outlive the program: the table of `Names`, in a file that programs share.

Each program keeps an exclusive `flock` on `programs/<program>` while it lives, so a name whose
holder was killed is free at once.
"""

import fcntl
import functools
import os
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import TypeVar

import trio

from .._util.forks import kept_from_forks
from .._util.groups import open_service_nursery
from .._values.errors import HarnessError
from .._values.pool import Pool
from .names import Names
from .schema import MIGRATIONS
from .services import logger

T = TypeVar("T")

_APPLICATION_ID = 0x41435048  # "ACPH"
_LOCK_SECONDS = 5.0  # For another program's transaction, which takes milliseconds.
_RETRY_SECONDS = 1.0


class StateDir(Names):
    """Each call is one transaction, on a thread. A write that fails is owed until it succeeds."""

    def __init__(self, runtime: str, limits: Pool, folder: Path) -> None:
        super().__init__(runtime, limits)
        self.program = secrets.token_hex(8)
        self.path = folder / "sessions.sqlite3"
        self._programs = folder / "programs"
        self._turnstile = trio.CapacityLimiter(1)
        self._owed: list[Callable[[], object]] = []
        self._owing = trio.Event()

    @functools.cached_property
    def stores(self) -> Path:
        (folder := self.path.with_name("principals")).mkdir(mode=0o700, exist_ok=True)
        return folder

    def now(self) -> float:
        return time.time()

    def lives(self, program: str) -> bool:
        path = self._programs / os.path.basename(program)
        try:
            with open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    async def run(self, work: Callable[[], T]) -> T:
        def in_transaction() -> T:
            owed = self._owed.copy()
            try:
                with self.db:
                    self.db.execute("BEGIN IMMEDIATE")
                    for write in owed:
                        write()
                    self.expire()
                    result = work()
            except (sqlite3.Error, OSError) as error:
                raise HarnessError(f"{self.path} cannot be used: {error}") from None
            del self._owed[: len(owed)]
            return result

        return await trio.to_thread.run_sync(in_transaction, limiter=self._turnstile)

    def run_soon(self, work: Callable[[], object]) -> None:
        self._owed.append(work)
        self._owing.set()

    async def pay(self) -> bool:
        try:
            if self._owed:
                await self.run(lambda: None)
        except HarnessError as error:
            logger.error("session names could not be written: %s", error)
            return False
        return True

    @trio.lowlevel.enable_ki_protection
    async def keep_paying(self) -> None:
        while True:
            await self._owing.wait()
            self._owing = trio.Event()
            while not await self.pay():  # noqa: ASYNC110
                await trio.sleep(_RETRY_SECONDS)

    def open(self, cleanup: ExitStack) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite would create it readable by all. Closing another descriptor would drop its locks.
        if not self.path.exists():
            self.path.touch(mode=0o600)
        self.db = sqlite3.connect(
            self.path, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        cleanup.enter_context(closing(self.db))
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            self._migrate()
            # Inside the transaction, so that no one takes the new lock file for a dead one.
            self._programs.mkdir(mode=0o700, exist_ok=True)
            for other in self._programs.iterdir():
                self.lives(other.name)
            lock = os.open(self._programs / self.program, os.O_CREAT | os.O_WRONLY, 0o600)
            cleanup.callback(os.close, lock)
            cleanup.enter_context(kept_from_forks(lock))
            cleanup.callback((self._programs / self.program).unlink, missing_ok=True)
            fcntl.flock(lock, fcntl.LOCK_EX)

    def _migrate(self) -> None:
        def ask(query: str) -> int | str:
            answer: int | str = self.db.execute(query).fetchone()[0]
            return answer

        application, version = ask("PRAGMA application_id"), int(ask("PRAGMA user_version"))
        is_new = not (application or version or ask("SELECT count(*) FROM sqlite_master"))
        if application != _APPLICATION_ID and not is_new:
            raise sqlite3.DatabaseError("it is some other program's database")
        if version > len(MIGRATIONS):
            raise ValueError(
                f"{self.path} has format version {version}, and this release reads up to "
                f"{len(MIGRATIONS)}: upgrade trio-acp-harness, or choose another state_dir"
            )
        if (verdict := ask("PRAGMA quick_check(1)")) != "ok":
            raise sqlite3.DatabaseError(verdict)
        for number, statements in enumerate(MIGRATIONS[version:], version + 1):
            for statement in statements:
                self.db.execute(statement)
            self.db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            self.db.execute(f"PRAGMA user_version = {number}")


@asynccontextmanager
async def open_state_dir(runtime: str, limits: Pool, folder: Path) -> AsyncIterator[Names]:
    """Raises `ValueError` for a file that is newer or damaged, and leaves it untouched."""
    names = StateDir(runtime, limits, folder)
    with ExitStack() as cleanup:
        try:
            await trio.to_thread.run_sync(names.open, cleanup)
        except (sqlite3.Error, OSError) as error:
            raise ValueError(
                f"{names.path} cannot be used ({error}): move it away, or choose another state_dir"
            ) from None
        try:
            async with open_service_nursery() as nursery:
                nursery.start_soon(names.keep_paying)
                yield names
        finally:
            with trio.move_on_after(_LOCK_SECONDS, shield=True):
                await names.pay()
