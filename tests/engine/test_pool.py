import collections
import contextlib

import pytest
import trio
import trio.testing

import harness
from harness import Pool, open_client
from harness.testing import Exit, IgnoreCancels, Recall, Sleep

from ..helpers import Tapped, say, usual_agent

ONE_SEAT = Pool(max_processes=1, sessions_per_process=1)


@pytest.mark.parametrize(("seats", "processes"), [(1, 4), (2, 2), (32, 1)])
async def test_sessions_are_packed(autojump_clock, seats, processes):
    async with open_client(usual_agent(), pool=Pool(sessions_per_process=seats)) as client:
        for name in "abcd":
            await client.open_session(name)
        assert client.statistics().processes == processes


async def test_a_turn_that_gives_up_on_the_pool_is_at_capacity(autojump_clock):
    async with open_client(usual_agent(), pool=ONE_SEAT) as client:
        async with client.prompt("hang").stream() as turn:
            await anext(turn)
            prompt = client.prompt("x").session("s")
            for waits, attempt in [
                (0, prompt.wait_if_busy(0)),
                (2, prompt.wait_if_busy(2)),
                (3, prompt.options(timeout=3)),
            ]:
                began = trio.current_time()
                with pytest.raises(harness.AtCapacity):
                    await attempt.call()
                assert trio.current_time() == began + waits
        assert await say(client, "x") == "x"


async def test_a_throwaway_turn_frees_its_seat_for_the_very_next_one(autojump_clock):
    agent = usual_agent()
    async with open_client(agent, pool=ONE_SEAT) as client:
        for _ in range(50):
            await client.prompt("x").wait_if_busy(0).call()
    assert agent.starts == 1


@pytest.mark.parametrize("named", [True, False])
async def test_a_thousand_turns_at_once_finish_in_order_of_arrival(autojump_clock, named):
    agent, finished = usual_agent().on("work", Sleep(1)), []

    async def work(number):
        await trio.sleep(number / 1e6)
        await say(client, "work", f"s{number}" if named else None)
        finished.append(number)

    async with open_client(agent) as client, trio.open_nursery() as nursery:
        for number in range(1000):
            nursery.start_soon(work, number)
    assert [number // 128 for number in finished] == [number // 128 for number in range(1000)]
    assert agent.starts == 4


async def test_an_idle_session_gives_up_its_seat_and_keeps_its_context(autojump_clock):
    async with open_client(usual_agent(), pool=ONE_SEAT) as client:
        await say(client, "mine", "a")
        await say(client, "yours", "b")
        assert await say(client, "recall", "a") == "mine"
        assert [session.name for session in client.sessions.opened()] == ["a", "b"]


async def test_a_session_that_could_not_come_back_keeps_its_seat(autojump_clock):
    async with open_client(usual_agent(operations=[]), pool=ONE_SEAT) as client:
        await say(client, "mine", "a")
        with pytest.raises(harness.AtCapacity):
            await say(client, "yours", "b")
        assert await say(client, "recall", "a") == "mine"


async def test_a_process_with_shared_mcp_servers_serves_one_principal(autojump_clock):
    agent = usual_agent().on("work", Sleep(1), Recall())
    runtime = Tapped(agent)
    runtime.mcp_is_per_session = False
    most = 0

    async def work(who, session):
        nonlocal most
        prompt = client.prompt(f"work {who}").principal(who).session(session)
        await prompt.call()
        assert (await prompt.call()).content == f"work {who}"
        most = max(most, agent.running)

    async with open_client(runtime, pool=Pool(max_processes=2)) as client:
        async with trio.open_nursery() as nursery:
            for who in "abcde":
                for session in ("x", "y", "z"):
                    nursery.start_soon(work, who, session)
    assert most == 2
    for wire in runtime.wires:
        prompts = [m["params"]["prompt"] for _, m in wire if m.get("method") == "session/prompt"]
        assert len(collections.Counter(map(str, prompts))) <= 1


async def test_an_unknown_agent_with_per_user_credentials_serves_one_principal(autojump_clock):
    async def credentials(server, principal):
        return None

    for settings, processes in [({}, 1), ({"mcp_auth": credentials}, 2)]:
        async with open_client(Tapped(usual_agent()), **settings) as client:
            for who in ("ann", "bob"):
                await client.open_session("s", principal=who)
            assert client.statistics().processes == processes


async def test_warm_processes_start_ahead_and_stay(autojump_clock):
    agent = usual_agent()
    async with open_client(agent, pool=Pool(warm=2, sessions_per_process=1)) as client:
        await trio.sleep(1)
        assert agent.running == 2
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(say, client, "x", None)
        assert agent.starts == 4
        await trio.sleep(10_000)
        assert agent.running == 2


async def test_stuck_processes_at_most_double_the_pool(autojump_clock):
    agent = usual_agent(operations=[]).on("deaf", IgnoreCancels(), Sleep())
    async with open_client(agent, pool=Pool(max_processes=1)) as client:
        for name in ("a", "b"):
            await say(client, "pins its process", name)
            with pytest.raises(harness.TurnTimeout):
                await say(client, "deaf", None, timeout=1)
            await trio.sleep(6)
        with pytest.raises(harness.AtCapacity):
            await say(client, "x", "c")
        assert agent.running == 2


async def test_an_agent_that_crashes_at_every_start_is_retried_with_back_off(autojump_clock):
    agent = usual_agent().before("initialize", Exit())
    async with open_client(agent, pool=Pool(warm=1)) as client:
        await trio.sleep(1000)
        assert (agent.starts, client.is_alive()) == (1, False)
        while trio.current_time() < 1060:
            with pytest.raises(harness.AgentUnavailable, match="initialize"):
                await say(client, "x")
        assert agent.starts < 20
        agent.before("initialize")
        assert (await say(client, "x"), client.is_alive()) == ("x", True)


async def test_an_idle_session_of_another_principal_gives_up_its_seat(autojump_clock):
    agent = usual_agent()
    agent.mcp_is_per_session = False  # As on OpenCode.
    async with open_client(agent, pool=Pool(max_processes=2, sessions_per_process=1)) as client:
        await client.prompt("hi").session("idle").principal("bob").call()
        async with client.prompt("hang").session("long").principal("ann").stream() as turn:
            await anext(turn)
            await client.prompt("hi").session("next").principal("ann").options(timeout=60).call()


async def test_calls_without_a_session_keep_to_the_process_limit(autojump_clock):
    agent = usual_agent(operations=()).on("stuck", IgnoreCancels(), Sleep())
    async with open_client(agent, pool=Pool(max_processes=1)) as client:
        for number in range(6):
            with contextlib.suppress(harness.HarnessError), trio.move_on_after(10):
                await client.harness_info()
            with contextlib.suppress(harness.HarnessError):
                await say(client, "keep", f"kept{number}", timeout=1)
            with contextlib.suppress(harness.HarnessError):
                await say(client, "stuck", None, timeout=1)
            await trio.sleep(10)
        assert agent.running <= 3  # Twice max_processes, and one spare for such calls.


@pytest.mark.parametrize("operations", [[], ["session/load"]])
async def test_sessions_that_cannot_be_closed_do_not_pile_up(autojump_clock, operations):
    agent = usual_agent(operations=operations)
    runtime = Tapped(agent)
    async with open_client(runtime, pool=Pool(max_processes=1)) as client:
        await say(client, "kept")
        for _ in range(450):
            await client.prompt("x").wait_if_busy(0).call()
        assert await say(client, "recall") == "kept"
    opened = [sum(m.get("method") == "session/new" for _, m in wire) for wire in runtime.wires]
    assert len(opened) == 5
    assert max(opened) <= 101


async def test_a_call_that_waits_for_a_process_gives_up_or_is_closed(autojump_clock, tmp_path):
    async def wait_in_vain():
        with pytest.raises(harness.ConnectionLost, match="closed"):
            await client.using(workspace=tmp_path).harness_info()

    async with trio.open_nursery() as nursery:
        async with open_client(usual_agent(operations=[]), pool=ONE_SEAT) as client:
            await say(client, "pins its process")
            with pytest.raises(harness.AtCapacity):
                await client.using(workspace=tmp_path, timeout=5).harness_info()
            nursery.start_soon(wait_in_vain)
            await trio.sleep(1)


async def test_a_turn_that_will_not_wait_still_gets_an_idle_sessions_seat(autojump_clock):
    agent = usual_agent()
    agent.mcp_is_per_session = False
    async with open_client(agent, pool=Pool(max_processes=2)) as client:
        for text in ("mine", "recall"):
            for who in "abcde":
                prompt = client.prompt(text).principal(who).session("s").wait_if_busy(0)
                assert (await prompt.call()).content == "mine"
