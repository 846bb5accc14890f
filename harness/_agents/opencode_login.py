"""Lends OpenCode's login to a principal's store, and gives refreshed tokens back.

It is copied and not linked. Version 2 keeps it beside the conversations, and in version 1 an entry
can name config to load, so nothing but tokens may come back.
"""

import json
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from .._util.aliases import Json
from .._util.groups import open_service_nursery
from . import launch, stand_in, store_rows
from .named_stores import own_file

DATA = "data/opencode"
DATABASE = f"{DATA}/opencode.db"
_LOOK_SECONDS = 1
_TOKENS = ("access", "refresh", "expires")
_COLUMNS = ("access_token", "refresh_token", "token_expiry")


@asynccontextmanager
async def lent(data: Path, database: Path, store: Path) -> AsyncIterator[None]:
    """The data folder and the database are the user's."""

    def exchange() -> None:
        # A file is half written, or a database is locked. The next look will do.
        with suppress(ValueError, OSError):
            _exchange_file((data / "auth.json").resolve(), own_file(store, f"{DATA}/auth.json"))
        with suppress(ValueError, OSError, sqlite3.Error):
            _exchange_rows(database, own_file(store, DATABASE))

    async def watch() -> None:
        while True:
            await trio.sleep(_LOOK_SECONDS)
            await trio.to_thread.run_sync(exchange)

    await trio.to_thread.run_sync(exchange)
    try:
        async with open_service_nursery() as nursery:
            nursery.start_soon(watch)
            yield
    finally:
        with trio.CancelScope(shield=True):  # It waits for a lock only so long.
            await trio.to_thread.run_sync(exchange)


def _exchange_file(shared: Path, own: Path) -> None:
    theirs, ours = (json.loads(launch.text_of(path) or "{}") for path in (shared, own))
    ours = ours if isinstance(ours, dict) else {}
    newest = {name: _refreshed(entry, ours.get(name), _TOKENS) for name, entry in theirs.items()}
    for path, entries in ((shared, theirs), (own, ours)):
        if entries != newest:
            stand_in.replace(path, json.dumps(newest, indent=2).encode())


def _exchange_rows(shared: Path, own: Path) -> None:
    if not shared.is_file():
        return
    with store_rows.opened(shared, own) as (theirs, ours):
        # A newer version has made rows from the file, of which the user's database knows nothing.
        is_ahead = len(ours.rows("migration")) > len(theirs.rows("migration"))
        for table in ("credential", "account", "account_state"):
            before = {row["id"]: row for row in ours.rows(table)}
            for row in theirs.rows(table):
                newest = _refreshed_row(row, old := before.pop(row["id"], None))
                if newest != row:
                    with theirs.changing():
                        if row in theirs.rows(table):  # Or the user has just changed it.
                            theirs.add(table, [newest], "REPLACE")
                if newest != old:
                    with ours.changing():
                        if not old or old in ours.rows(table):
                            ours.add(table, [newest], "REPLACE")
            for id in () if is_ahead else before:  # The user has logged out.
                ours.execute(f"DELETE FROM {table} WHERE id = ?", [id])


def _refreshed_row(row: Json, own: Json | None) -> Json:
    if not own or "value" not in row:
        return _refreshed(row, own, _COLUMNS)
    value = json.loads(row["value"])
    newest = _refreshed(value, json.loads(str(own.get("value"))), _TOKENS)
    return row if newest is value else row | {"value": json.dumps(newest)}


def _refreshed(entry: Json, own: object, fields: tuple[str, str, str]) -> Json:
    """The user's entry, with the tokens of the principal's copy if they expire later."""
    match entry.get(fields[-1]), isinstance(own, dict) and [own.get(name) for name in fields]:
        case int(expiry), [str(), str(), int(later)] as tokens if later > expiry:
            return entry | dict(zip(fields, tokens, strict=True))
    return entry
