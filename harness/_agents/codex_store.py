"""Moves a conversation from one of Codex's folders to another.

It is a file, from which Codex fills its databases. A fork's file only names a start of its
parent's. So a fork is made whole as it moves, and a parent leaves what its forks rest on.
"""

import fcntl
import glob
import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .._values.errors import SessionBusy
from . import stand_in, stores

_ARCHIVE, _INDEX = "archived_sessions", "session_index.jsonl"
_NOTHING = {"type": "event_msg", "payload": {"type": "token_count", "info": None}}
_LOCK_TRIES, _LOCK_PAUSE = 100, 0.1
_REBUILT_BYTES = 64 * 1024 * 1024


class _Base(NamedTuple):
    """The start of another conversation's file, which comes before a fork's."""

    thread_id: str
    end_ordinal_exclusive: int = 0
    end_byte_offset: int = 0


def move(shared: Path, databases: Path, own: Path, id: str) -> None:
    """The file is the last to go, so that a second try finds all that is left."""
    if not (file := _find(shared / "sessions", id)):
        return
    with _locked(shared / f"thread-writer-locks/{id}.lock"):
        ancestors = list(_ancestors(shared, file))
        parts = [_start(path, base) for path, base in reversed(ancestors)]
        text = _joined([*parts, file.read_bytes()]) if parts else file.read_bytes()
        stand_in.replace(stores.place_in(own, file.relative_to(shared)), text)
        _drop_title(shared, id)
        for snapshot in shared.glob(f"shell_snapshots/{id}.*"):
            snapshot.unlink()
        _forget(databases, kept := _needed(shared, file, id))
        if kept.end_byte_offset:
            stand_in.replace(stores.place_in(shared, f"{_ARCHIVE}/{file.name}"), _start(file, kept))
        file.unlink()
        for path, (parent, *_) in ancestors:
            if _find(own / "sessions", parent) and _needed(shared, path, parent) == _Base(parent):
                _forget(databases, _Base(parent))
                path.unlink()


def _joined(parts: list[bytes]) -> bytes:
    """One file, under the last one's header. Codex reads back only as far as a header."""
    headers, bodies = zip(*(part.split(b"\n", 1) for part in parts), strict=True)
    _, *later = map(json.loads, headers)
    fillers = [each | _NOTHING for each in later]  # They keep the lines' numbers.
    for key in ("history_base", "forked_from_ordinal_exclusive"):
        later[-1]["payload"].pop(key, None)
    lines = (json.dumps(each).encode() for each in [later[-1] | {"ordinal": 0}, *fillers])
    return b"".join(line + b"\n" + body for line, body in zip(lines, bodies, strict=True))


def _find(folder: Path, id: str) -> Path | None:
    return next(folder.rglob(f"rollout-*-{glob.escape(id)}.jsonl*"), None)


def _base(file: Path) -> _Base | None:
    with suppress(OSError, ValueError, KeyError, TypeError), file.open("rb") as lines:
        base = json.loads(lines.readline())["payload"]["history_base"]
        return _Base(*(base[name] for name in _Base._fields))
    return None


def _ancestors(home: Path, file: Path) -> Iterator[tuple[Path, _Base]]:
    if (base := _base(file)) and (
        parent := _find(home / "sessions", base.thread_id) or _find(home / _ARCHIVE, base.thread_id)
    ):
        yield parent, base
        yield from _ancestors(home, parent)


def _needed(home: Path, file: Path, id: str) -> _Base:
    """How much of a file its forks rest on."""
    month = file.name[: len("rollout-2000-01")]
    bases = (_base(each) for each in home.glob("*sessions/**/rollout-*") if each.name >= month)
    return max((base for base in bases if base and base.thread_id == id), default=_Base(id))


def _start(file: Path, base: _Base) -> bytes:
    with file.open("rb") as text:
        return text.read(base.end_byte_offset)


def _drop_title(shared: Path, id: str) -> None:
    # In place, since a sandbox may have this very file mounted.
    with _locked(shared / f"{_INDEX}.lock"), (shared / _INDEX).open("a+b") as index:
        index.seek(0)
        others = [line for line in index if id.encode() not in line]
        index.truncate(0)
        index.writelines(others)


def _forget(folder: Path, kept: _Base) -> None:
    """Delete a conversation's rows, but for those of the start that is kept."""
    for path in folder.glob("*.sqlite"):
        with closing(sqlite3.connect(path, timeout=10, isolation_level=None)) as db:
            db.executescript("PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON")
            for (table,) in db.execute("SELECT name FROM sqlite_master").fetchall():
                names = {row[1] for row in db.execute(f'PRAGMA table_info("{table}")')}
                keys = {"id"} if table == "threads" else names & {"thread_id", "rollout"}
                later = " AND rollout_ordinal >= :end_ordinal_exclusive"
                for key in keys:
                    query = f'DELETE FROM "{table}" WHERE {key} = :thread_id'
                    db.execute(query + later * ("rollout_ordinal" in names), kept._asdict())
                if table == "thread_history_projection_state" and kept.end_byte_offset:
                    columns = "thread_id, next_rollout_ordinal, next_rollout_byte_offset"
                    db.execute(f"INSERT INTO {table} ({columns}) VALUES (?, ?, ?)", kept)
            # Earlier versions of a row linger in free space and in the journal.
            with suppress(sqlite3.OperationalError):
                if db.total_changes and path.stat().st_size < _REBUILT_BYTES:
                    db.execute("VACUUM")
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Codex lets go of a conversation a moment after it is closed."""
    path.parent.mkdir(0o700, exist_ok=True)
    with path.open("ab") as file:
        for _ in range(_LOCK_TRIES):
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_LOCK_PAUSE)
        else:
            raise SessionBusy(f"another Codex client holds {path}: close the conversation there")
        yield
