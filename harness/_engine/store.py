"""Session names that outlive the program: a SQLite map from name to the agent's conversation.

Format version 1 (`PRAGMA user_version`) is the `sessions` table below. A row's `holder` is the
session that has it open, as `<program>.<session>`. Each program keeps an exclusive `flock` on
`programs/<program>` while it lives, so a row whose holder was killed is free at once.
"""

import fcntl
import os
import secrets
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import trio

from .._values.errors import HarnessError, SessionBusy
from .._values.settings import Settings

FORMAT_VERSION = 1
_APPLICATION_ID = 0x41435048  # "ACPH"
_LOCK_SECONDS = 5.0  # For another program's transaction, which takes milliseconds.
_SCHEMA = [
    """CREATE TABLE sessions (
        runtime TEXT NOT NULL, workspace TEXT NOT NULL, scope TEXT NOT NULL,
        principal TEXT NOT NULL, name TEXT NOT NULL, conversation TEXT, holder TEXT,
        PRIMARY KEY (runtime, workspace, scope, principal, name)
    ) WITHOUT ROWID""",
    "CREATE INDEX by_conversation ON sessions (runtime, workspace, conversation)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
]
_HERE = "runtime = :runtime AND workspace = :workspace"
_ROW = f"{_HERE} AND scope = :scope AND principal = :principal AND name = :name"

T = TypeVar("T")


class Claim(NamedTuple):
    granted: bool
    conversation: str | None = None


class Store:
    """Each method is one transaction, on a thread, in the order of the calls."""

    def __init__(self, folder: Path, runtime: str, workspace: str) -> None:
        self._path = folder / "sessions.sqlite3"
        self._programs = folder / "programs"
        self._program = secrets.token_hex(8)
        self._here = {"runtime": runtime, "workspace": workspace}
        self._turnstile = trio.CapacityLimiter(1)

    async def claim(self, key: Any, session: object) -> Claim:
        """Hold a name, unless it is open in a live session."""
        row = self._row(key, session)

        def claim() -> Claim:
            conversation, holder = self._read(row)
            if holder and self._lives(holder.partition(".")[0]):
                return Claim(False)
            self._db.execute(
                "INSERT OR REPLACE INTO sessions VALUES "
                "(:runtime, :workspace, :scope, :principal, :name, :id, :holder)",
                row | {"id": conversation},
            )
            return Claim(True, conversation)

        return await self._run(claim)

    async def record(
        self, key: Any, session: object, conversation: str | None, *, exclusive: bool
    ) -> None:
        row = self._row(key, session) | {"id": conversation}

        def record() -> None:
            same = f"SELECT 1 FROM sessions WHERE {_HERE} AND conversation = :id"
            if exclusive and self._db.execute(same, row).fetchone():
                raise SessionBusy(f"conversation {conversation!r} has another name: close that")
            self._db.execute(
                f"UPDATE sessions SET conversation = :id WHERE {_ROW} AND holder = :holder", row
            )

        await self._run(record)

    async def release(self, key: Any, session: object, *, forget: bool) -> None:
        row, mine = self._row(key, session) | {"forget": forget}, f"{_ROW} AND holder = :holder"

        def release() -> None:
            gone = "(:forget OR conversation IS NULL)"
            self._db.execute(f"DELETE FROM sessions WHERE {mine} AND {gone}", row)
            self._db.execute(f"UPDATE sessions SET holder = NULL WHERE {mine}", row)

        await self._run(release)

    async def forget(self, key: Any) -> None:
        """Forget a name, unless another program has it open."""
        row = self._row(key, None)

        def forget() -> None:
            program = (self._read(row)[1] or "").partition(".")[0]
            if program == self._program:  # Its session is closing, and will release the row.
                self._db.execute(f"UPDATE sessions SET conversation = NULL WHERE {_ROW}", row)
            elif not (program and self._lives(program)):
                self._db.execute(f"DELETE FROM sessions WHERE {_ROW}", row)

        await self._run(forget)

    async def rows(self) -> list[tuple[str, str | None, str, str, bool]]:
        """The scope, principal, name and conversation of each name, and if it is open elsewhere."""

        def rows() -> list[tuple[str, str | None, str, str, bool]]:
            found = self._db.execute(
                "SELECT scope, principal, name, conversation, holder FROM sessions "
                f"WHERE {_HERE} AND conversation IS NOT NULL",
                self._here,
            ).fetchall()
            programs = {(row[4] or "").partition(".")[0] for row in found} - {"", self._program}
            live = set(filter(self._lives, programs))
            return [
                (scope, principal or None, name, id, (holder or "").partition(".")[0] in live)
                for scope, principal, name, id, holder in found
            ]

        return await self._run(rows)

    def _row(self, key: Any, session: object) -> dict[str, object]:
        holder = f"{self._program}.{id(session):x}"
        names = {"scope": key.scope, "principal": key.principal or "", "name": key.name}
        return {**self._here, **names, "holder": holder}

    def _read(self, row: dict[str, object]) -> tuple[str | None, str | None]:
        found = self._db.execute(f"SELECT conversation, holder FROM sessions WHERE {_ROW}", row)
        return found.fetchone() or (None, None)

    def _lives(self, program: str) -> bool:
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

    async def _run(self, work: Callable[[], T]) -> T:
        def in_transaction() -> T:
            try:
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    return work()
            except (sqlite3.Error, OSError) as error:
                raise HarnessError(f"{self._path} cannot be used: {error}") from None

        return await trio.to_thread.run_sync(in_transaction, limiter=self._turnstile)

    def _open(self, cleanup: ExitStack) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite would create it readable by all. Closing another descriptor would drop its locks.
        if not self._path.exists():
            self._path.touch(mode=0o600)
        self._db = sqlite3.connect(
            self._path, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        cleanup.enter_context(closing(self._db))
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._check_format()
            # Inside the transaction, so that no one takes the new lock file for a dead one.
            self._programs.mkdir(mode=0o700, exist_ok=True)
            for other in self._programs.iterdir():
                self._lives(other.name)
            lock = os.open(self._programs / self._program, os.O_CREAT | os.O_WRONLY, 0o600)
            cleanup.callback(os.close, lock)
            cleanup.callback((self._programs / self._program).unlink, missing_ok=True)
            fcntl.flock(lock, fcntl.LOCK_EX)

    def _check_format(self) -> None:
        def ask(query: str) -> object:
            return self._db.execute(query).fetchone()[0]

        application, version = ask("PRAGMA application_id"), ask("PRAGMA user_version")
        if not (application or version or ask("SELECT count(*) FROM sqlite_master")):
            for statement in _SCHEMA:
                self._db.execute(statement)
        elif application != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is some other program's database")
        elif version != FORMAT_VERSION:
            raise ValueError(
                f"{self._path} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}: upgrade trio-acp-harness, or choose another state_dir"
            )
        elif (verdict := ask("PRAGMA quick_check(1)")) != "ok":
            raise sqlite3.DatabaseError(verdict)


@asynccontextmanager
async def open_store(runtime: str, settings: Settings) -> AsyncIterator[Store]:
    """Raises `ValueError` for a file that is newer or damaged, and leaves it untouched."""
    assert settings.state_dir
    store = Store(settings.state_dir, runtime, str(settings.workspace))
    with ExitStack() as cleanup:
        try:
            await trio.to_thread.run_sync(store._open, cleanup)
        except (sqlite3.Error, OSError) as error:
            raise ValueError(
                f"{store._path} cannot be used ({error}): move it away, or choose another state_dir"
            ) from None
        yield store
