"""Session names and the owners of conversations: SQLite tables, here in memory."""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import trio

from .._util import own_files
from .._values.errors import LimitExceeded, SessionBusy
from .._values.pool import Pool
from .schema import MIGRATIONS

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")

_ROW = " AND ".join(f"{c} = :{c}" for c in ("runtime", "workspace", "scope", "principal", "name"))
_HELD = f"{_ROW} AND holder = :holder"
_RECORD = (
    "conversation = :id, store = :store, birth = :birth, "
    "has_context = :has_context, originals = :originals"
)
_THAT_ONE = "runtime = :runtime AND id = :id AND store = :store"


class Key(NamedTuple):
    """What tells sessions apart. A throwaway session has no name."""

    workspace: str
    scope: str
    principal: str | None
    name: str | None


class Ref(NamedTuple):
    """One conversation. Some agents reuse an id, so `birth` tells which of those it is."""

    id: str
    store: str = ""
    birth: str = ""


class Record(NamedTuple):
    """What a name keeps of its conversation."""

    ref: Ref | None
    has_context: bool
    originals: Mapping[str, str]


class Row(NamedTuple):
    key: Key
    ref: Ref
    open_elsewhere: bool


class Owned(NamedTuple):
    ref: Ref
    scope: str
    principal: str | None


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
            columns = "conversation, store, birth, has_context, originals, holder"
            found = self.db.execute(f"SELECT {columns} FROM sessions WHERE {_ROW}", row).fetchone()
            if not found:
                self._add(row)
                return Record(None, False, {})
            id, store, birth, has_context, originals, held_by = found
            if self._is_elsewhere(held_by):
                return None
            self.db.execute(
                f"UPDATE sessions SET holder = :holder, forget_at = NULL WHERE {_ROW}", row
            )
            ref = Ref(id, store, birth) if id else None
            return Record(ref, bool(id and has_context), json.loads(originals))

        return await self.run(claim)

    async def save(self, key: Key, holder: int, record: Record, *, exclusive: bool) -> None:
        row = self._row(key, holder, record)

        def save() -> None:
            same = (
                "SELECT 1 FROM sessions WHERE runtime = :runtime "
                "AND conversation = :id AND store = :store AND birth = :birth"
            )
            if exclusive and self.db.execute(f"{same} AND NOT ({_ROW})", row).fetchone():
                raise SessionBusy(f"conversation {row['id']!r} has another name: close that")
            self.db.execute(f"UPDATE sessions SET {_RECORD} WHERE {_HELD}", row)

        await self.run(save)

    def release(self, key: Key, holder: int, record: Record, idle_for: float) -> None:
        row, keep = self._row(key, holder, record), self._limits.forget_after
        row["forget_at"] = keep and self.now() + keep - idle_for
        update = f"UPDATE sessions SET {_RECORD}, holder = NULL, forget_at = :forget_at"
        statement = f"{update if record.ref else 'DELETE FROM sessions'} WHERE {_HELD}"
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
        columns = (
            "workspace, scope, nullif(principal, ''), name, holder, conversation, store, birth"
        )
        where = "".join(f" AND {column} = :{column}" for column in ("runtime", *equal))
        query = f"SELECT {columns} FROM sessions WHERE conversation IS NOT NULL{where}"

        def rows() -> list[Row]:
            found = self.db.execute(query, equal | {"runtime": self._runtime})
            return [Row(Key(*r[:4]), Ref(*r[5:]), self._is_elsewhere(r[4])) for r in found]

        return await self.run(rows)

    async def own(self, ref: Ref, scope: str, principal: str | None) -> None:
        """Record whose a conversation is. Only a principal's latest `max_names` are kept."""
        row = ref._asdict() | {
            "runtime": self._runtime,
            "scope": scope,
            "principal": principal or "",
        }
        theirs = "FROM conversations WHERE runtime = :runtime AND principal = :principal"
        latest = f"(SELECT coalesce(max(serial), 0) {theirs})"

        def own() -> None:
            self.db.execute(
                "INSERT OR REPLACE INTO conversations "
                f"VALUES (:runtime, :id, :store, :birth, :scope, :principal, {latest} + 1)",
                row,
            )
            self.db.execute(
                f"DELETE {theirs} AND serial <= {latest} - {self._limits.max_names}", row
            )

        await self.run(own)

    async def disown(self, ref: Ref, successor: str) -> None:
        """A conversation has gone from its store. Any other with its id has that birth."""
        row = ref._asdict() | {"runtime": self._runtime, "birth": successor}
        change = "UPDATE conversations SET birth = :birth, scope = '', principal = ''"
        if not self.is_empty:
            await self.run(lambda: self.db.execute(f"{change} WHERE {_THAT_ONE}", row))

    async def owners(self, **equal: str) -> list[Owned]:
        """The conversations that have these values in their columns."""
        where = " AND ".join(f"{column} = :{column}" for column in ("runtime", *equal))
        columns = "id, store, birth, scope, nullif(principal, '')"

        def owners() -> list[Owned]:
            query = f"SELECT {columns} FROM conversations WHERE {where}"
            found = self.db.execute(query, equal | {"runtime": self._runtime})
            return [Owned(Ref(*row[:3]), *row[3:]) for row in found]

        return await self.run(owners)

    def folder_of(self, store: str) -> Path:
        """Where a principal's own store is."""
        name = hashlib.sha256(ascii((self._runtime, store)).encode()).hexdigest()[:24]
        (folder := self.stores / name).mkdir(mode=0o700, exist_ok=True)
        return folder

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
            row |= record.ref._asdict() if record.ref else {}
            row |= {"has_context": record.has_context, "originals": json.dumps(record.originals)}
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

    @functools.cached_property
    def stores(self) -> Path:
        return own_files.make_temporary_stores()

    @property
    def is_empty(self) -> bool:
        return "db" not in vars(self)

    def close(self) -> None:
        if not self.is_empty:
            self.db.close()
        if "stores" in vars(self):
            shutil.rmtree(self.stores, ignore_errors=True)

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
