"""Moves a conversation from one of Codex's folders to another.

It is a file, from which Codex fills its databases. A fork's file only names a start of its
parent's, so that start is archived wherever a fork needs it.
"""

import fcntl
import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from .._values.errors import SessionBusy
from . import stand_in, stores

_ARCHIVE, _INDEX = "archived_sessions", "session_index.jsonl"
_LOCK_TRIES, _LOCK_PAUSE = 100, 0.1
_REBUILT_BYTES = 64 * 1024 * 1024


def move(shared: Path, databases: Path, own: Path, id: str) -> None:
    """The file is the last to go, so that a second try finds all that is left."""
    if not (file := _find(shared, "sessions", id)):
        return
    with _locked(shared / f"thread-writer-locks/{id}.lock"):
        ancestors = list(_ancestors(shared, file))
        for _, path, size in ancestors:
            _archive(path, size, own)
        _forget(own, id)
        stand_in.replace(stores.place_in(own, file.relative_to(shared)), file.read_bytes())
        stores.place_in(own, f"{_ARCHIVE}/{file.name}").unlink(missing_ok=True)
        _move_title(shared, own, id)
        _forget(databases, id)
        for snapshot in shared.glob(f"shell_snapshots/{id}.*"):
            snapshot.unlink()
        if size := _needed(shared, file, id):
            stand_in.replace(stores.place_in(shared, f"{_ARCHIVE}/{file.name}"), _head(file, size))
        file.unlink()
        for parent, path, _ in ancestors:
            if _find(own, "sessions", parent) and not _needed(shared, path, parent):
                _forget(databases, parent)
                path.unlink()


def _find(home: Path, folder: str, id: str) -> Path | None:
    return next((each for each in _files(home, folder) if f"-{id}." in each.name), None)


def _files(home: Path, folder: str) -> Iterator[Path]:
    return (home / folder).rglob("rollout-*.jsonl*")


def _base(file: Path) -> tuple[str, int]:
    """The parent's id, and how many bytes of its file come before this one."""
    with suppress(OSError, ValueError, KeyError, TypeError), file.open("rb") as lines:
        base = json.loads(lines.readline())["payload"]["history_base"]
        return base["thread_id"], base["end_byte_offset"]
    return "", 0


def _ancestors(home: Path, file: Path) -> Iterator[tuple[str, Path, int]]:
    parent, size = _base(file)
    if parent and (found := _find(home, "sessions", parent) or _find(home, _ARCHIVE, parent)):
        yield parent, found, size
        yield from _ancestors(home, found)


def _needed(home: Path, file: Path, id: str) -> int:
    """How much of a file its forks rest on."""
    day = file.name[: len("rollout-2000-01-01")]
    files = (each for folder in ("sessions", _ARCHIVE) for each in _files(home, folder))
    bases = (_base(each) for each in files if each.name >= day)
    return max((size for parent, size in bases if parent == id), default=0)


def _archive(file: Path, size: int, own: Path) -> None:
    if all(each.stat().st_size < size for each in own.glob(f"*sessions/**/{file.name}")):
        stand_in.replace(stores.place_in(own, f"{_ARCHIVE}/{file.name}"), _head(file, size))


def _head(file: Path, size: int) -> bytes:
    with file.open("rb") as text:
        return text.read(size)


def _move_title(shared: Path, own: Path, id: str) -> None:
    with _locked(shared / f"{_INDEX}.lock"), (shared / _INDEX).open("a+b") as index:
        index.seek(0)
        lines, theirs = index.readlines(), own / _INDEX
        if titles := [line for line in lines if id.encode() in line]:
            had = theirs.read_bytes() if theirs.is_file() and not theirs.is_symlink() else b""
            stand_in.replace(theirs, had + titles[-1])
            index.truncate(0)  # In place, since a sandbox may have this very file mounted.
            index.writelines(line for line in lines if id.encode() not in line)


def _forget(folder: Path, id: str) -> None:
    columns = (
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
        "WHERE t.type = 'table' AND (c.name IN ('thread_id', 'rollout') OR t.name = 'threads' "
        "AND c.name = 'id')"
    )
    for path in folder.glob("*.sqlite"):
        with closing(sqlite3.connect(path, timeout=10, isolation_level=None)) as db:
            db.executescript("PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON")
            for table, column in db.execute(columns).fetchall():
                db.execute(f'DELETE FROM "{table}" WHERE {column} = ?', [id])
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
