"""Session names that outlive the program."""

import contextlib
import resource
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing

import pytest
import trio

import harness
from harness import open_client
from harness.testing import Answer, Fail, Sleep

from ..helpers import say, usual_agent


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


async def test_a_restarted_program_continues_by_name(state, tmp_path):
    agent = usual_agent()
    async with open_client(agent, state_dir=state) as client:
        await client.open_session("s")
        await say(client, "mine")
        await client.prompt("anns").session("s").principal("ann").call()
        await say(client, "throwaway", None)
    assert [path.stat().st_mode & 0o077 for path in (state, *state.rglob("*"))] == [0, 0, 0]
    async with open_client(agent, state_dir=state) as client:
        assert list(await client.sessions.names()) == ["s"]
        anns = (await client.sessions.names(principal="ann"))["s"]
        with pytest.raises(harness.SessionBusy):
            await client.sessions.load("stolen", anns)
        assert anns not in [stored.id for stored in await client.sessions.list()]
        assert await say(client, "recall") == "mine"
        assert await say(client.scoped("web"), "recall") == ""
    async with open_client(agent, state_dir=state, workspace=tmp_path) as client:
        assert await client.sessions.names() == {}
    agent.id = "another"
    async with open_client(agent, state_dir=state) as client:
        assert await client.sessions.names() == {}


async def test_close_and_forget_after_forget_the_name(state):
    agent = usual_agent()
    async with open_client(agent, state_dir=state) as client:
        for name in ("closed", "closed-later", "expires", "stays"):
            await say(client, "one", name)
        await client.sessions.close("closed")
    async with open_client(agent, state_dir=state, pool=harness.Pool(forget_after=0.01)) as client:
        await client.sessions.close("closed-later")
        await say(client, "two", "expires")
        while client.statistics().sessions:  # noqa: ASYNC110
            await trio.sleep(0.01)
    async with open_client(agent, state_dir=state) as client:
        assert list(await client.sessions.names()) == ["stays"]


async def test_a_conversation_that_is_gone_is_reported_once(state):
    agent = usual_agent(operations=["session/load"])
    async with open_client(agent, state_dir=state) as client:
        await say(client, "one")
    async with open_client(
        agent.before("session/load", Fail(code=-32002)), state_dir=state
    ) as client:
        with pytest.raises(harness.SessionLost):
            await say(client, "two")
    async with open_client(agent, state_dir=state) as client:
        assert await say(client, "recall") == ""


async def test_two_programs_take_turns_with_a_conversation(state):
    agent, heard = usual_agent(), []

    async def wait_for_it():
        heard.append(await say(second, "recall"))

    async with open_client(agent, state_dir=state) as second, trio.open_nursery() as nursery:
        async with open_client(agent, state_dir=state) as first:
            await say(first, "one")
            [session] = first.sessions.opened()
            assert await say(second, "free", "other") == "free"
            with pytest.raises(harness.SessionBusy, match="another program"):
                await second.prompt("x").session("s").wait_if_busy(0).call()
            with pytest.raises(harness.SessionBusy):
                await second.sessions.resume("alias", session.id)
            with pytest.raises(harness.SessionBusy):
                await second.sessions.delete(session.id)
            nursery.start_soon(wait_for_it)
            await say(first, "two")
    assert heard == ["one | two"]


async def test_a_kill_loses_no_name_and_holds_none(state, tmp_path):
    command = usual_agent().command(tmp_path)
    program = f"""
        import itertools, sys, trio, harness
        async def main():
            async with harness.open_client({command!r}, state_dir={str(state)!r}) as client:
                for number in itertools.count():
                    name = f"{{sys.argv[1]}}-{{number}}"
                    await client.prompt(name).session(name).call()
                    print(name, flush=True)
        trio.run(main)
    """
    names = []

    async def run_and_kill(label, after):
        argv = [sys.executable, "-c", textwrap.dedent(program), label]
        host = await trio.lowlevel.open_process(argv, stdout=subprocess.PIPE)
        async with host.stdout:
            output = await host.stdout.receive_some()
            await trio.sleep(after)
            host.kill()
            output += b"".join([data async for data in host.stdout])
        assert await host.wait() == -signal.SIGKILL
        names.extend(output.decode().split())

    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(run_and_kill, f"p{number}", 0.037 * number)
    assert len(names) >= 4
    async with open_client(command, state_dir=state) as client:
        for name in names:
            assert (
                await client.prompt("recall").session(name).wait_if_busy(0).call()
            ).content == name


def newer(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


def foreign(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE theirs (x)")


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (newer, "format version 99"),
        (foreign, "other program's database"),
        (lambda path: path.write_bytes(b"not a database" * 100), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 8192), "move it away"),
    ],
)
async def test_a_newer_or_damaged_file_is_refused_and_left_alone(state, spoil, named):
    async with open_client(usual_agent(), state_dir=state) as client:
        await say(client, "one")
    path = state / "sessions.sqlite3"
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=named):
        async with open_client(usual_agent(), state_dir=state):
            pass
    assert path.read_bytes() == before


async def test_a_file_in_format_1_opens(state, tmp_path):
    state.mkdir()
    with closing(sqlite3.connect(state / "sessions.sqlite3")) as db, db:
        db.executescript("""
            CREATE TABLE sessions (
                runtime TEXT NOT NULL, workspace TEXT NOT NULL, scope TEXT NOT NULL,
                principal TEXT NOT NULL, name TEXT NOT NULL, conversation TEXT, holder TEXT,
                PRIMARY KEY (runtime, workspace, scope, principal, name)
            ) WITHOUT ROWID;
            CREATE INDEX by_conversation ON sessions (runtime, workspace, conversation);
            PRAGMA application_id = 1094930504;
            PRAGMA user_version = 1;
        """)
        rows = [("", "", "a", "id-a", None), ("3:web", "ann", "b", "id-b", "dead.1")]
        insert = "INSERT INTO sessions VALUES ('scripted', ?, ?, ?, ?, ?, ?)"
        db.executemany(insert, [(str(tmp_path.resolve()), *row) for row in rows])
    async with open_client(usual_agent(), state_dir=state, workspace=tmp_path) as client:
        assert await client.sessions.names() == {"a": "id-a"}
        assert await client.scoped("web").sessions.names(principal="ann") == {"b": "id-b"}


async def test_two_programs_cannot_load_one_conversation_at_once(tmp_path):
    agent = usual_agent().before("session/load", Sleep(0.3))
    loaded = []

    async def load(client, name):
        with contextlib.suppress(harness.SessionBusy):
            await client.sessions.load(name, id)
            loaded.append(name)

    async with open_client(agent, state_dir=tmp_path) as one:
        await say(one, "first")
        id = (await one.sessions.names())["s"]
        await one.sessions.close("s")
        async with open_client(agent, state_dir=tmp_path) as two, trio.open_nursery() as nursery:
            nursery.start_soon(load, one, "a")
            nursery.start_soon(load, two, "b")
    assert len(loaded) == 1


async def test_a_cancelled_load_still_holds_its_conversation_against_other_programs(tmp_path):
    agent = usual_agent().before("session/load", Sleep(0.3))
    async with open_client(agent, state_dir=tmp_path) as one:
        await say(one, "first")
        id = (await one.sessions.names())["s"]
        await one.sessions.close("s")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(one.sessions.load, "a", id)
            while not agent.params("session/load"):  # noqa: ASYNC110
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()
        await trio.sleep(0.6)
        assert [session.id for session in one.sessions.opened()] == [id]
        async with open_client(agent, state_dir=tmp_path) as two:
            with pytest.raises(harness.SessionBusy):
                await two.sessions.resume("b", id)


async def test_a_close_in_another_program_does_not_expose_a_running_conversation(tmp_path):
    agent = usual_agent()
    async with open_client(agent, state_dir=tmp_path) as one:
        await say(one, "first")
        id = (await one.sessions.names())["s"]
        async with open_client(agent, state_dir=tmp_path) as two:
            await two.sessions.close("s")
            async with one.prompt("hang").session("s").stream() as turn:
                await anext(turn)
                with pytest.raises(harness.SessionBusy):
                    await two.sessions.resume("t", id)


async def test_a_turn_that_arrives_during_a_close_starts_afresh(tmp_path):
    agent, names = usual_agent(), [f"s{number}" for number in range(24)]
    async with open_client(agent, state_dir=tmp_path) as client:
        for name in names:
            await say(client, "old", name)
    recalled = set()

    async def recall(name):
        with contextlib.suppress(harness.TurnCancelled):  # It came first, and the close ended it.
            recalled.add(await say(client, "recall", name))

    async with open_client(agent, state_dir=tmp_path) as client:
        for name in names:  # Each is a coin toss.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.sessions.close, name)
                nursery.start_soon(recall, name)
    assert "old" not in recalled


async def test_a_conversation_with_a_recorded_name_cannot_get_a_second(tmp_path):
    agent = usual_agent()
    async with open_client(agent, state_dir=tmp_path) as client:
        await say(client, "first", "a")
    async with open_client(agent, state_dir=tmp_path) as client:
        id = (await client.sessions.names())["a"]
        with contextlib.suppress(harness.SessionBusy):
            await client.sessions.load("b", id)
        # Either refusing the load or moving the name is right.
        assert list((await client.sessions.names()).values()) == [id]


@contextlib.contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_failed_write_locks_a_name_for_nobody(state, monkeypatch):
    monkeypatch.setattr("harness._engine.state_dir._RETRY_SECONDS", 0.01)
    monkeypatch.setattr("harness._engine.state_dir.logger.disabled", True)
    agent = usual_agent()
    async with (
        open_client(agent, state_dir=state) as one,
        open_client(agent, state_dir=state) as other,
    ):
        for name, client in [("ours", one), ("theirs", other)]:
            await say(one, "before", name)
            with full_disk(), pytest.raises(harness.HarnessError, match="cannot be used"):
                await one.sessions.close(name)
            assert await say(client, "recall", name, timeout=30) == ""


async def test_an_idle_name_is_free_for_another_program(state):
    agent, pool = usual_agent(), harness.Pool(session_ttl=0.01)
    async with (
        open_client(agent, state_dir=state, pool=pool) as one,
        open_client(agent, state_dir=state, pool=pool) as other,
    ):
        await say(one, "first")
        await say(other, "second")
        assert await say(one, "recall") == "first | second"


async def test_a_name_is_forgotten_by_the_time_that_its_own_program_set(state, monkeypatch):
    agent = usual_agent()
    for name, forget_after in [("brief", 100), ("long", 10_000), ("kept", None)]:
        pool = harness.Pool(forget_after=forget_after)
        async with open_client(agent, state_dir=state, pool=pool) as client:
            await say(client, "one", name)
    later = time.time() + 1000
    monkeypatch.setattr("harness._engine.state_dir.StateDir.now", lambda _: later)
    async with open_client(agent, state_dir=state, pool=harness.Pool(forget_after=1)) as client:
        assert list(await client.sessions.names()) == ["kept", "long"]


async def test_the_names_of_all_programs_count_towards_the_limit(state):
    agent, pool = usual_agent(), harness.Pool(max_names=2)
    for name in "ab":
        async with open_client(agent, state_dir=state, pool=pool) as client:
            await say(client, name, name)
    async with open_client(agent, state_dir=state, pool=harness.Pool(max_names=1)) as client:
        with pytest.raises(harness.LimitExceeded):
            await say(client, "c", "c")
        assert [await say(client, "recall", name) for name in "ab"] == ["a", "b"]


async def test_a_turns_option_does_not_outlive_a_restart(state):
    agent = usual_agent()
    async with open_client(agent, state_dir=state) as client:
        await say(client, "one", model="large")
    kept = {"id": "model", "currentValue": "large", "options": [{"value": "small"}]}
    agent.before("session/resume", Answer({"configOptions": [kept]}))
    agent.before("session/set_config_option", Answer({}))
    async with open_client(agent, state_dir=state) as client:
        assert (await client.open_session("s")).configuration.applied("model") == "small"
