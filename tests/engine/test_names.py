"""Names outlast idleness, and only a close, `forget_after` or the agent's word ends them."""

import gc
import tracemalloc

import pytest
import trio

import harness
from harness import Pool, open_client
from harness.testing import Exit, Fail, Sleep

from ..helpers import methods, say, usual_agent


async def test_an_idle_session_is_closed_and_its_name_continues(autojump_clock):
    agent = usual_agent()
    async with open_client(agent, pool=Pool(session_ttl=100, process_ttl=10)) as client:
        for word in "abc":
            await say(client, word)
            await trio.sleep(99)
        assert "session/close" not in methods(agent)
        await trio.sleep(5)
        assert (client.sessions.opened(), client.statistics().sessions, agent.running) == ([], 0, 1)
        await trio.sleep(10**7)
        assert (agent.running, list(await client.sessions.names())) == (0, ["s"])
        assert await say(client, "recall") == "a | b | c"


async def test_a_turn_that_comes_while_an_idle_session_closes_continues_it(autojump_clock):
    agent = usual_agent().before("session/close", Sleep(2))
    async with open_client(agent, pool=Pool(session_ttl=10)) as client:
        await say(client, "one")
        await trio.sleep(11)
        assert await say(client, "recall") == "one"


async def test_where_the_agent_cannot_continue_the_loss_is_told_once(autojump_clock):
    async with open_client(usual_agent(operations=[]), pool=Pool(session_ttl=10)) as client:
        await say(client, "one")
        await client.open_session("unused")
        await trio.sleep(100)
        with pytest.raises(harness.SessionLost):
            await say(client, "recall")
        assert [await say(client, "recall", name) for name in ("s", "unused")] == ["", ""]


@pytest.mark.parametrize("session_ttl", [10, 1000])
async def test_forget_after_counts_from_the_last_turn(autojump_clock, session_ttl):
    pool = Pool(session_ttl=session_ttl, forget_after=100)
    async with open_client(usual_agent(), pool=pool) as client:
        for word in "ab":
            await say(client, word)
            await trio.sleep(99)
        assert await say(client, "recall") == "a | b"
        await trio.sleep(101)
        assert await client.sessions.names() == {}
        assert await say(client, "recall") == ""


async def test_an_idle_name_can_be_closed_forked_and_deleted_but_not_taken(autojump_clock):
    async with open_client(usual_agent(), pool=Pool(session_ttl=1)) as client:
        for name in "abc":
            await say(client, name, name)
        await trio.sleep(10)
        sessions, ids = client.sessions, await client.sessions.names()
        assert await sessions.list(principal="bob") == []
        with pytest.raises(harness.SessionBusy):
            await sessions.resume("theirs", ids["a"], principal="bob")
        await sessions.fork("a", "copy")
        await sessions.close("b")
        await sessions.delete(ids["c"])
        assert list(await sessions.names()) == ["a", "copy"]
        assert await say(client, "recall", "copy") == "a"


@pytest.mark.parametrize(
    "trouble",
    [
        Fail("Internal error"),
        Fail("MCP server 'tracker' failed: Session not found"),
        Fail("overloaded", 529),
        Exit(),
        Sleep(),
    ],
    ids=repr,
)
async def test_a_passing_error_forgets_nothing(autojump_clock, trouble):
    agent = usual_agent()
    async with open_client(agent, pool=Pool(session_ttl=1)) as client:
        await say(client, "one")
        agent.before("session/resume", trouble).before("session/load", trouble)
        for _ in range(5):
            await trio.sleep(10)
            with pytest.raises(harness.HarnessError) as raised:
                await say(client, "recall")
            assert not isinstance(raised.value, harness.SessionLost)
        agent.before("session/resume")
        assert await say(client, "recall") == "one"


@pytest.mark.parametrize(
    ("code", "words"),
    [(-32002, "Resource not found"), (-32602, "Session not found"), (-32603, "unknown session {}")],
)
async def test_the_agents_word_that_it_is_gone_forgets_it(autojump_clock, code, words):
    agent = usual_agent(operations=["session/load"])
    async with open_client(agent, pool=Pool(session_ttl=1)) as client:
        await say(client, "one")
        agent.before("session/load", Fail(words.format((await client.sessions.names())["s"]), code))
        await trio.sleep(10)
        with pytest.raises(harness.SessionLost):
            await say(client, "recall")
        assert await say(client, "recall") == ""


async def test_a_principal_has_a_limit_that_costs_nobody_a_name(autojump_clock, tmp_path):
    async with open_client(usual_agent(), pool=Pool(max_names=2, session_ttl=1)) as client:
        await say(client, "one", "a")
        await trio.sleep(10)
        await say(client.using(workspace=tmp_path).scoped("web"), "two", "b")
        with pytest.raises(harness.LimitExceeded, match="2 session names: close some"):
            await say(client, "three", "c")
        await say(client, "a throwaway", None)
        await client.prompt("theirs").session("c").principal("ann").call()
        assert await say(client, "recall", "a") == "one"
        await client.sessions.close("a")
        assert await say(client, "three", "c") == "three"


async def test_an_idle_name_takes_under_a_kilobyte(autojump_clock, tmp_path):
    agent, count = usual_agent(), 400
    pool = Pool(session_ttl=1, forget_after=10**6)

    async def held_after(prefix):
        for number in range(count):
            await say(client, "x", f"{prefix}-{number:032}")
        await trio.sleep(1000)
        agent.received.clear()
        gc.collect()
        db = client._engine.names.db
        [[table]] = db.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        )
        return table + tracemalloc.get_traced_memory()[0]  # With the agent's own copy.

    async with open_client(agent, pool=pool, workspace=tmp_path, model="large") as client:
        tracemalloc.start()
        try:
            before, after = await held_after("a"), await held_after("b")
        finally:
            tracemalloc.stop()
        assert len(await client.sessions.names()) == 2 * count
    assert 0 < (after - before) / count < 1024
