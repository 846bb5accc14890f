"""Moves one conversation between two of an agent's SQLite databases, as goose and OpenCode have.

The tables are read from the database, since they change with nearly every version.
"""

import itertools
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .._util.aliases import Json
from .._values.errors import AgentUnavailable
from . import stores

_CONVERSATIONS = ("sessions", "session", "session_v2")
_OWNER_COLUMNS = ("session_id", "aggregate_id")
# Without these, the agent would try to make its tables again.
_MIGRATIONS = dict.fromkeys(["schema_version", "migration", "data_migration"], "1")
_MIGRATIONS["kv"] = "key LIKE 'migration.%'"
# Rows that conversations share, and name by their key.
_SHARED = {"project": "id", "workspace": "id", "blob": "hash", "instruction_blob": "hash"}
_SAVED_RESULT = r"((?:[\w-]+/)+(?:tool_\w+|sh_\w+\.out|goose_mcp_response_\w+\.txt))"
_MOVES = "acp_harness_moves"
_BUSY_SECONDS = 10
_MOST_REWRITTEN_BYTES = 64 * 1024 * 1024


class Database(sqlite3.Connection):
    def rows(self, table: str, where: str = "1", *values: object) -> list[Json]:
        """A table that is missing has none."""
        if not (names := self.columns(table)):
            return []
        found = self.execute(f'SELECT * FROM "{table}" WHERE {where}', values)
        return [dict(zip(names, row, strict=True)) for row in found]

    def columns(self, table: str) -> list[str]:
        return [row[1] for row in self.execute(f'PRAGMA table_info("{table}")')]

    def add(self, table: str, rows: Iterable[Json], on_conflict: str = "IGNORE") -> None:
        for row in rows:
            names, marks = '", "'.join(row), ", ".join("?" * len(row))
            insert = f'INSERT OR {on_conflict} INTO "{table}" ("{names}") VALUES ({marks})'
            self.execute(insert, [*row.values()])

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self:
            self.execute("BEGIN IMMEDIATE")
            yield

    def take_tables_of(self, other: "Database") -> None:
        """Make an empty database what the agent would have made it."""
        if self.rows("sqlite_master"):
            return
        self.execute("PRAGMA journal_mode = WAL")
        with self.changing():
            if not self.rows("sqlite_master"):  # Or another thread was quicker.
                for each in other.rows("sqlite_master", "name NOT LIKE 'sqlite_%'"):
                    self.execute(each["sql"])
                for table, where in _MIGRATIONS.items():
                    self.add(table, other.rows(table, where))


@contextmanager
def opened(shared: Path, own: Path) -> Iterator[tuple[Database, Database]]:
    """Both databases. A shared one that is missing reads as empty."""
    with (
        closing(_connect(shared if shared.is_file() else ":memory:")) as theirs,
        closing(_connect(own)) as ours,
    ):
        ours.take_tables_of(theirs)
        yield theirs, ours


def _connect(path: Path | str) -> Database:
    return sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, factory=Database)


class Results(NamedTuple):
    """Where the files are to which long results were saved, and where in a store they go."""

    shared: Path
    store: Path
    folder: str


def move(shared: Path, own: Path, id: str, results: Results, born: str | None = None) -> str:
    """Returns its id in `own`, which stands for nothing there if it was not found.

    With `born`, one that was created at another time is not the conversation that is meant.
    """
    with _explained(shared, own), opened(shared, own) as (theirs, ours):
        theirs.execute("PRAGMA secure_delete = ON")
        with theirs.changing():  # It is whole in `own` before it leaves.
            found = [row for table in _CONVERSATIONS for row in theirs.rows(table, "id = ?", id)]
            if born and any(_digits(row["created_at"]) != _digits(born) for row in found):
                found = []
            with ours.changing():
                if not found:  # Perhaps it has been moved, and the program then crashed.
                    moves = ours.rows(_MOVES, "id = ? AND born IS ?", id, born)
                    return str(moves[0]["new_id"]) if moves else f"{id}-lost"
                # An id with a date and a counter may be taken. Any other is this one, half moved.
                ids = (f"{id}-{n}" if n else id for n in itertools.count())
                new_id = next(each for each in ids if not ours.rows("sessions", "id = ?", each))
                parts = list(_parts(theirs, id))
                _copy(theirs, ours, parts, {id: new_id}, results)
                ours.execute(f"CREATE TABLE IF NOT EXISTS {_MOVES} (id PRIMARY KEY, born, new_id)")
                ours.add(_MOVES, [{"id": id, "born": born, "new_id": new_id}], "REPLACE")
            for table, column, owner in parts:
                theirs.execute(f'DELETE FROM "{table}" WHERE {column} = ?', [owner])
            if theirs.columns("blob_ref"):
                theirs.execute("DELETE FROM blob WHERE hash NOT IN (SELECT hash FROM blob_ref)")
        with suppress(sqlite3.OperationalError):  # Older copies of its rows are in unused space.
            if shared.stat().st_size < _MOST_REWRITTEN_BYTES:
                theirs.execute("VACUUM")
            theirs.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return new_id


@contextmanager
def _explained(shared: Path, own: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise AgentUnavailable(
            f"a conversation could not be moved from {shared} to {own}, and is kept: {error}"
        ) from error


def _parts(database: Database, id: str) -> Iterator[tuple[str, str, str]]:
    """The table, column and value that select each part of a conversation and its subagents'."""
    ids = [id]
    for each in ids:
        for table in (row["name"] for row in database.rows("sqlite_master", "type = 'table'")):
            columns = database.columns(table)
            owners = ("id",) if table in _CONVERSATIONS else _OWNER_COLUMNS
            yield from ((table, column, each) for column in owners if column in columns)
            if table in _CONVERSATIONS and "parent_id" in columns:
                children = database.rows(table, "parent_id = ?", each)
                ids += [child["id"] for child in children if child["id"] not in ids]


def _copy(
    theirs: Database,
    ours: Database,
    parts: list[tuple[str, str, str]],
    new_ids: dict[str, str],
    results: Results,
) -> None:
    a_result = re.compile(re.escape(f"{results.shared}/") + _SAVED_RESULT)
    keys: set[str] = set()
    names: set[str] = set()
    for table, column, owner in parts:
        rows = theirs.rows(table, f"{column} = ? ORDER BY rowid", owner)
        for row in rows:
            for name, text in [pair for pair in row.items() if isinstance(pair[1], str)]:
                keys.update([text] if name.endswith("_id") else re.findall(r"[\da-f]{64}", text))
                names.update(a_result.findall(text))
                row[name] = a_result.sub(
                    lambda match: f"{results.store}/{results.folder}/{match[1]}", text
                )
            row[column] = new_ids.get(owner, owner)
            if isinstance(row.get("id"), int):  # A counter of the whole table.
                del row["id"]
        if rows:
            ours.execute(f'DELETE FROM "{table}" WHERE {column} = ?', [rows[0][column]])
            ours.add(table, rows, "ABORT")
    for (table, column), key in itertools.product(_SHARED.items(), keys):
        ours.add(table, theirs.rows(table, f"{column} = ?", key))
    for name in names:
        if (file := results.shared / name).is_file():
            stores.move(file, stores.place_in(results.store, f"{results.folder}/{name}"))


def _digits(time: str) -> str:
    return re.sub(r"\D", "", time)
