"""Session names, and the conversation that each continues: an SQLite table, here in memory.

A row's `holder` is the session that has it open, as `<program>.<session>`. A name with none is
idle, and is this row and nothing else. `PRAGMA user_version` is the number of `MIGRATIONS` applied.
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import trio

from .._values.errors import LimitExceeded, SessionBusy
from .._values.pool import Pool

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")

MIGRATIONS = [
    [
        """CREATE TABLE sessions (
            runtime TEXT NOT NULL, workspace TEXT NOT NULL, scope TEXT NOT NULL,
            principal TEXT NOT NULL, name TEXT NOT NULL, conversation TEXT, holder TEXT,
            PRIMARY KEY (runtime, workspace, scope, principal, name)
        ) WITHOUT ROWID""",
        "CREATE INDEX by_conversation ON sessions (runtime, workspace, conversation)",
    ],
    [
        "ALTER TABLE sessions ADD COLUMN has_context INTEGER NOT NULL DEFAULT 1",
        "ALTER TABLE sessions ADD COLUMN originals TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE sessions ADD COLUMN forget_at REAL",
        "CREATE INDEX by_deadline ON sessions (forget_at) WHERE forget_at IS NOT NULL",
        "DROP INDEX by_conversation",
        "CREATE INDEX by_conversation ON sessions (runtime, conversation)",
        """CREATE TABLE counts (
            runtime TEXT, principal TEXT, names INTEGER, PRIMARY KEY (runtime, principal)
        ) WITHOUT ROWID""",
        "INSERT INTO counts SELECT runtime, principal, count(*) FROM sessions GROUP BY 1, 2",
        """CREATE TRIGGER count_up AFTER INSERT ON sessions BEGIN
            INSERT INTO counts VALUES (new.runtime, new.principal, 1)
            ON CONFLICT (runtime, principal) DO UPDATE SET names = names + 1;
        END""",
        """CREATE TRIGGER count_down AFTER DELETE ON sessions BEGIN
            UPDATE counts SET names = names - 1
            WHERE runtime = old.runtime AND principal = old.principal;
            DELETE FROM counts
            WHERE runtime = old.runtime AND principal = old.principal AND names = 0;
        END""",
    ],
]
_ROW = " AND ".join(f"{c} = :{c}" for c in ("runtime", "workspace", "scope", "principal", "name"))
_HELD = f"{_ROW} AND holder = :holder"
_RECORD = "conversation = :id, has_context = :has_context, originals = :originals"


class Key(NamedTuple):
    """What tells sessions apart. A throwaway session has no name."""

    workspace: str
    scope: str
    principal: str | None
    name: str | None


class Record(NamedTuple):
    """What a name keeps of its conversation."""

    id: str | None
    has_context: bool
    originals: Mapping[str, str]


class Row(NamedTuple):
    key: Key
    id: str
    open_elsewhere: bool


class Names:
    """Calls take effect in the order in which they are made."""

    program = "this"

    def __init__(self, runtime: str, limits: Pool) -> None:
        self._runtime = runtime
        self._limits = limits

    async def claim(self, key: Key, holder: int) -> Record | None:
        """Hold a name, unless another program does. A session of ours that does is closing."""
        row = self._row(key, holder)

        def claim() -> Record | None:
            columns = "conversation, has_context, originals, holder"
            found = self.db.execute(f"SELECT {columns} FROM sessions WHERE {_ROW}", row).fetchone()
            if not found:
                self._add(row)
                return Record(None, False, {})
            id, has_context, originals, held_by = found
            if self._is_elsewhere(held_by):
                return None
            self.db.execute(
                f"UPDATE sessions SET holder = :holder, forget_at = NULL WHERE {_ROW}", row
            )
            return Record(id, bool(id and has_context), json.loads(originals))

        return await self.run(claim)

    async def save(self, key: Key, holder: int, record: Record, *, exclusive: bool) -> None:
        row = self._row(key, holder, record)

        def save() -> None:
            same = "SELECT 1 FROM sessions WHERE runtime = :runtime AND conversation = :id"
            if exclusive and self.db.execute(f"{same} AND NOT ({_ROW})", row).fetchone():
                raise SessionBusy(f"conversation {record.id!r} has another name: close that")
            self.db.execute(f"UPDATE sessions SET {_RECORD} WHERE {_HELD}", row)

        await self.run(save)

    def release(self, key: Key, holder: int, record: Record, idle_for: float) -> None:
        row, keep = self._row(key, holder, record), self._limits.forget_after
        row["forget_at"] = keep and self.now() + keep - idle_for
        update = f"UPDATE sessions SET {_RECORD}, holder = NULL, forget_at = :forget_at"
        statement = f"{update if record.id else 'DELETE FROM sessions'} WHERE {_HELD}"
        self.run_soon(lambda: self.db.execute(statement, row))

    def forget(self, key: Key) -> None:
        """Forget a name, unless another program has it open."""
        row = self._row(key, 0)

        def forget() -> None:
            found = self.db.execute(f"SELECT holder FROM sessions WHERE {_ROW}", row).fetchone()
            if found and not self._is_elsewhere(found[0]):
                self.db.execute(f"DELETE FROM sessions WHERE {_ROW}", row)

        self.run_soon(forget)

    async def rows(self, **equal: str) -> list[Row]:
        """The names that have a conversation, and these values in their columns."""
        columns = "workspace, scope, nullif(principal, ''), name, conversation, holder"
        where = "".join(f" AND {column} = :{column}" for column in ("runtime", *equal))
        query = f"SELECT {columns} FROM sessions WHERE conversation IS NOT NULL{where}"

        def rows() -> list[Row]:
            found = self.db.execute(query, equal | {"runtime": self._runtime})
            return [Row(Key(*key), id, self._is_elsewhere(holder)) for *key, id, holder in found]

        return await self.run(rows)

    def _add(self, row: dict[str, object]) -> None:
        query = "SELECT names FROM counts WHERE runtime = :runtime AND principal = :principal"
        [count] = self.db.execute(query, row).fetchone() or [0]
        if count >= self._limits.max_names:
            raise LimitExceeded(
                f"one principal may have {self._limits.max_names:,} session names: close some, "
                "or see `forget_after` and `max_names` in `Pool`"
            )
        self.db.execute(
            "INSERT INTO sessions (runtime, workspace, scope, principal, name, holder) "
            "VALUES (:runtime, :workspace, :scope, :principal, :name, :holder)",
            row,
        )

    def _row(self, key: Key, holder: int, record: Record | None = None) -> dict[str, object]:
        row = key._asdict() | {"runtime": self._runtime, "principal": key.principal or ""}
        if record:
            row |= record._asdict() | {"originals": json.dumps(record.originals)}
        return row | {"holder": f"{self.program}.{holder}"}

    def _is_elsewhere(self, holder: str | None) -> bool:
        program = (holder or self.program).partition(".")[0]
        return program != self.program and self.lives(program)

    def expire(self) -> None:
        self.db.execute("DELETE FROM sessions WHERE forget_at <= ?", [self.now()])

    # Where the table is. `StateDir` has its own of these.

    @functools.cached_property
    def db(self) -> "sqlite3.Connection":
        import sqlite3  # A program that names no session does without.

        db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        db.executescript(";".join(statement for step in MIGRATIONS for statement in step))
        return db

    def close(self) -> None:
        if "db" in vars(self):
            self.db.close()

    def now(self) -> float:
        return trio.current_time()

    def lives(self, program: str) -> bool:
        return False

    async def run(self, work: Callable[[], T]) -> T:
        self.expire()
        return work()

    def run_soon(self, work: Callable[[], object]) -> None:
        """A write that nobody waits for. It comes before any later call."""
        work()
