"""Named sessions, options and stored conversations."""

import contextlib

import pytest
import trio

import harness
from harness import Operation, Text, UserText, open_client
from harness.testing import Answer, Fail, Say, Sleep

from ..helpers import events_of, failure, methods, say, usual_agent


async def test_a_name_belongs_to_its_principal_and_scope(autojump_clock):
    async with open_client(usual_agent()) as client:
        views = [client, client.scoped("web"), client.scoped("w").scoped("eb")]
        owners = [view.prompt().principal(who) for view in views for who in (None, "ann", "bob")]
        for number, owner in enumerate(owners):
            await owner.session("s").user(str(number)).call()
        for number, owner in enumerate(owners):
            assert (await owner.session("s").user("recall").call()).content == str(number)
        [anns] = client.sessions.opened(principal="ann")
        assert [each.id for each in await client.sessions.list(principal="ann")] == [anns.id]
        with pytest.raises(harness.SessionBusy):
            await client.sessions.load("theirs", anns.id, principal="bob")
        with pytest.raises(harness.SessionBusy):
            await client.sessions.delete(anns.id, principal="bob")


async def test_a_throwaway_session_is_closed_when_its_turn_ends(autojump_clock):
    agent = usual_agent()
    async with open_client(agent) as client:
        await say(client, "one", None)
        assert await say(client, "recall", None) == ""
        await trio.sleep(1)
        assert (client.statistics().sessions, methods(agent).count("session/close")) == (0, 2)


async def test_no_process_starts_until_one_is_needed(autojump_clock):
    agent = usual_agent()
    async with open_client(agent) as client:
        await client.sessions.close("none")
        assert (client.sessions.opened(), await client.sessions.names()) == ([], {})
        assert (client.runtime_id, client.is_alive(), agent.starts) == ("scripted", True, 0)
        assert await client.harness_info() == harness.HarnessInfo("scripted", "1")
        assert (await client.protocol_version(), agent.starts) == (1, 1)


async def test_a_turns_options_last_for_that_turn(autojump_clock):
    agent = usual_agent()
    async with open_client(agent, mode="plan") as client:
        assert await say(client, "options", model="large", mode="work") == "large work"
        agent.kill()
        await trio.sleep(1)
        assert await say(client, "options") == "small plan"
        assert await say(client, "options", model="large") == "large plan"
        assert await say(client, "options") == "small plan"
        changes = len(agent.params("session/set_config_option"))
        await say(client, "options")
        assert len(agent.params("session/set_config_option")) == changes


async def test_open_session_tells_what_was_applied(autojump_clock):
    async with open_client(usual_agent(), model="LARGE", mode="x", on_unsupported="warn") as client:
        configuration = (await client.open_session("s")).configuration
        assert "work, plan" in client.notices()[0].text
    assert [configuration.applied(name) for name in ("model", "mode", "provider")] == [
        "large",
        "work",
        None,
    ]
    assert configuration.unsupported == ("mode",)
    assert configuration.resolutions["model"] == harness.Resolution(
        "model", "LARGE", "large", "session/set_config_option"
    )


async def test_an_unsupported_option_fails_the_turn_before_its_prompt(autojump_clock):
    agent = usual_agent()
    async with open_client(agent) as client:
        [end] = await events_of(client.prompt("x").session("s").options(model="huge"))
        assert (failure(end), end.cause.offered) == (harness.UnsupportedOption, ("small", "large"))
        assert "session/prompt" not in methods(agent)
        assert await say(client, "options") == "small work"


async def test_close_ends_every_turn_and_the_name_starts_afresh(autojump_clock):
    async with open_client(usual_agent()) as client:
        prompt = client.prompt("hang").session("s")
        async with prompt.stream() as running, prompt.stream() as waiting:
            await anext(running)
            await client.sessions.close("s")
            for turn in (running, waiting):
                assert [failure(event) async for event in turn] == [harness.TurnCancelled]
        assert await say(client, "recall") == ""


async def test_close_succeeds_when_the_agent_refuses_or_hangs(autojump_clock):
    for step in (Fail(), Sleep()):
        async with open_client(usual_agent().before("session/close", step)) as client:
            await say(client, "one")
            await client.sessions.close("s")
            assert client.statistics().sessions == 0


async def test_stored_conversations_are_listed_loaded_resumed_and_deleted(autojump_clock):
    agent = usual_agent(page_size=2)
    async with open_client(agent) as client:
        for number in range(5):
            await say(client, f"turn {number}", None)
    async with open_client(agent) as client:
        sessions = client.sessions
        first, second, *rest = await sessions.list()
        assert len(rest) == 3
        assert await sessions.load("a", first.id) == [UserText("turn 0"), Text("turn 0")]
        assert await say(client, "recall", "a") == "turn 0"
        assert (await sessions.resume("b", second.id)).id == second.id
        assert await sessions.names() == {"a": first.id, "b": second.id}
        with pytest.raises(harness.SessionBusy, match="another name"):
            await sessions.resume("c", first.id)
        with pytest.raises(harness.SessionBusy, match="close it first"):
            await sessions.load("a", rest[0].id)
        assert len(await sessions.load("a", first.id)) == 4
        await sessions.delete(first.id)
        assert await sessions.names() == {"b": second.id}
        with pytest.raises(harness.AgentError, match="Not found"):
            await sessions.load("a", first.id)
        assert await say(client, "recall", "a") == ""


async def test_a_fork_goes_its_own_way(autojump_clock):
    async with open_client(usual_agent()) as client:
        await say(client, "shared", "a")
        await client.sessions.fork("a", "b")
        await say(client, "only b", "b")
        assert await say(client, "recall", "a") == "shared"
        assert await say(client, "recall", "b") == "shared | only b"
        with pytest.raises(harness.SessionBusy):
            await client.sessions.fork("a", "b")
        with pytest.raises(harness.SessionLost, match="no session 'x'"):
            await client.sessions.fork("x", "y")


async def test_an_operation_that_is_not_offered_sends_nothing(autojump_clock):
    agent = usual_agent(operations=[])
    async with open_client(agent) as client:
        sessions = client.sessions
        await say(client, "one")
        attempts = {
            Operation.LIST: sessions.list,
            Operation.LOAD: lambda: sessions.load("a", "id"),
            Operation.RESUME: lambda: sessions.resume("a", "id"),
            Operation.FORK: lambda: sessions.fork("s", "a"),
            Operation.DELETE: lambda: sessions.delete("id"),
        }
        for operation, attempt in attempts.items():
            assert not await sessions.supports(operation)
            with pytest.raises(harness.UnsupportedOperation, match=operation):
                await attempt()
        [session] = sessions.opened()
        with pytest.raises(harness.UnsupportedOperation):
            await sessions.load("s", session.id)
        assert await say(client, "recall") == "one"
    assert set(methods(agent)) == {"initialize", "session/new", "session/prompt"}


async def test_a_list_ends_when_its_cursor_repeats(autojump_clock):
    page = {"sessions": [{"sessionId": "1", "title": "T"}], "nextCursor": "again"}
    async with open_client(usual_agent().before("session/list", Answer(page))) as client:
        assert await client.sessions.list() == [harness.StoredSession("1", "T")]


@pytest.mark.parametrize("operation", [Operation.RESUME, Operation.LOAD])
async def test_after_a_crash_the_conversation_goes_on_with_our_options(autojump_clock, operation):
    agent = usual_agent(operations=[operation])
    async with open_client(agent, model="large", mode="plan") as client:
        await say(client, "one")
        async with client.prompt("hang").session("s").stream() as turn:
            await trio.sleep(1)
            agent.kill()
            text, end = [event async for event in turn]
        assert (text, failure(end)) == (Text("so far"), harness.ConnectionLost)
        assert await say(client, "recall") == "one | hang"
        assert await say(client, "options") == "large plan"


async def test_a_loss_is_told_once_and_to_a_turn_that_is_still_there(autojump_clock):
    agent = usual_agent(operations=[Operation.LOAD])
    agent.before("session/load", Say("replayed"), Sleep(2), Fail("gone", -32002))
    async with open_client(agent) as client:
        await say(client, "one")
        await client.open_session("unused")
        agent.kill()
        await trio.sleep(1)
        with pytest.raises(harness.TurnTimeout):
            await say(client, "gives up", timeout=1)
        await trio.sleep(5)
        with pytest.raises(harness.SessionLost, match="gone"):
            await say(client, "hears")
        assert await say(client, "recall") == ""
        assert await say(client, "afresh", "unused") == "afresh"


async def test_an_option_that_cannot_be_applied_again_fails_the_turn(autojump_clock):
    agent = usual_agent()
    async with open_client(agent, mode="plan") as client:
        await say(client, "one")
        agent.before("session/set_config_option", Fail()).kill()
        await trio.sleep(1)
        with pytest.raises(harness.UnsupportedOption):
            await say(client, "two")
    assert len(agent.params("session/prompt")) == 1


async def test_a_turn_after_a_cancelled_fork_keeps_its_deadline(autojump_clock):
    agent = usual_agent().before("session/fork", Sleep(50))
    async with open_client(agent) as client:
        await say(client, "one")
        with trio.move_on_after(1):
            await client.sessions.fork("s", "copy")
        started = trio.current_time()
        with pytest.raises(harness.HarnessError):
            await say(client, "hang", timeout=2)
        assert trio.current_time() - started == pytest.approx(2)


async def test_no_waiting_means_none_behind_a_cancelled_load(autojump_clock):
    agent = usual_agent().before("session/load", Sleep(50))
    async with open_client(agent) as client:
        await say(client, "one", "old")
        id = (await client.sessions.names())["old"]
        await client.sessions.close("old")
        with trio.move_on_after(1):
            await client.sessions.load("s", id)
        started = trio.current_time()
        with contextlib.suppress(harness.SessionBusy):
            await client.prompt("x").session("s").wait_if_busy(0).call()
        assert trio.current_time() == started


async def test_a_failed_load_does_not_take_back_what_another_name_now_has(autojump_clock):
    agent = usual_agent().before("session/load", Sleep(5))

    async def load_in_vain():
        with pytest.raises(harness.AgentError):
            await client.sessions.load("a", "nosuchid")

    async with open_client(agent) as client:
        id = (await client.open_session("a")).id
        async with trio.open_nursery() as nursery:
            nursery.start_soon(load_in_vain)
            await trio.sleep(1)
            with contextlib.suppress(harness.SessionBusy):
                await client.sessions.resume("b", id)
        assert list((await client.sessions.names()).values()).count(id) == 1


def agent_with(set_up):
    agent, adapter = usual_agent(), type("SetsUp", (harness.Adapter,), {})
    adapter.set_up = staticmethod(set_up)
    agent.adapter = lambda settings, emit: adapter(emit)
    return agent


async def test_a_session_whose_set_up_fails_is_closed(autojump_clock):
    async def set_up(session, params):
        await session.request("_vendor/set_up", {})

    agent = agent_with(set_up)
    async with open_client(agent) as client:
        for _ in range(3):
            with pytest.raises(harness.AgentError):
                await say(client, "x")
        await trio.sleep(10)
        assert len(agent.params("session/close")) == len(agent.params("session/new"))


async def test_a_conversation_has_its_owner_while_it_is_being_set_up(autojump_clock):
    async def set_up(session, params):
        await trio.sleep(2)

    agent = agent_with(set_up)
    async with open_client(agent) as client, trio.open_nursery() as nursery:
        nursery.start_soon(client.prompt("private").session("s").principal("ann").call)
        await trio.sleep(1)
        assert await client.sessions.list(principal="bob") == []
