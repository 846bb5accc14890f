"""Moving a conversation between databases, when a move is cut short or a store is tampered with."""

import sqlite3
from contextlib import closing

import pytest

import harness
from harness._agents import store_rows
from harness._agents.named_stores import own_file

TABLES = """
CREATE TABLE sessions (id TEXT PRIMARY KEY, created_at);
CREATE TABLE messages (id INTEGER PRIMARY KEY AUTOINCREMENT, session_id, text);
"""
BORN = "2027-01-04T15:05:10Z"


class Stores:
    def __init__(self, folder):
        self.shared, self.own = folder / "shared.db", folder / "own.db"
        self._results = store_rows.Results(folder, folder, "saved")
        self.run(self.shared, TABLES)
        self.add("1", "ann")
        self.add("2", "bob")

    def run(self, path, script):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(script)

    def add(self, id, text):
        self.run(self.shared, f"INSERT INTO sessions VALUES ('{id}', '2027-01-04 15:05:10')")
        self.run(self.shared, f"INSERT INTO messages VALUES (NULL, '{id}', '{text}')")

    def texts(self, path):
        with closing(sqlite3.connect(path)) as database:
            return dict(database.execute("SELECT session_id, text FROM messages"))

    def move(self, id, born=BORN):
        return store_rows.move(self.shared, self.own, id, self._results, born)


@pytest.fixture
def stores(tmp_path):
    return Stores(tmp_path)


def test_a_taken_id_is_changed_and_a_repeat_gives_the_same(stores):
    assert stores.move("1") == "1"
    stores.add("1", "ann again")
    assert stores.move("1") == stores.move("1") == "1-1"
    assert stores.texts(stores.own) == {"1": "ann", "1-1": "ann again"}
    assert stores.texts(stores.shared) == {"2": "bob"}


def test_a_move_that_is_cut_short_loses_nothing(stores):
    stop = "CREATE TRIGGER stop BEFORE DELETE ON messages BEGIN SELECT RAISE(ABORT, 'cut'); END"
    stores.run(stores.shared, stop)
    with pytest.raises(harness.AgentUnavailable, match="is kept: cut"):
        stores.move("1")
    assert stores.texts(stores.shared) == {"1": "ann", "2": "bob"}
    for path in (stores.shared, stores.own):
        stores.run(path, "DROP TRIGGER stop")
    id = stores.move("1")
    assert stores.texts(stores.own)[id] == "ann"
    assert stores.texts(stores.shared) == {"2": "bob"}


def test_one_that_was_born_at_another_time_stays(stores):
    stores.move("1")
    stores.add("1", "cat")
    assert stores.move("1", born="2027-01-03T00:00:00Z") not in stores.texts(stores.own)
    assert stores.texts(stores.shared) == {"1": "cat", "2": "bob"}


def test_a_link_in_a_store_is_not_followed(stores, tmp_path):
    (store := tmp_path / "store").mkdir()
    (store / "own.db").symlink_to(stores.shared)
    assert not own_file(store, "own.db").exists()
    (store / "data").symlink_to(tmp_path)
    with pytest.raises(harness.AgentUnavailable, match="leads out"):
        own_file(store, "data/shared.db")
