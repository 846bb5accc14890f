"""What a turn delivers, and how it ends."""

import contextvars
import math

import pytest
import trio
import trio.testing

import harness
from harness import Completed, Failed, Text, open_client
from harness.testing import (
    Ask,
    Fail,
    IgnoreCancels,
    OnCancel,
    Say,
    ScriptedAgent,
    Sleep,
    Stop,
    Think,
    Tool,
    Update,
)

from ..helpers import (
    all_tasks,
    answers,
    ask_and_go_on,
    chunk,
    events_of,
    failure,
    methods,
    say,
    usual_agent,
)

CANCELLED = {"outcome": {"outcome": "cancelled"}}


async def test_call_returns_the_text_alone(autojump_clock):
    usage = {"inputTokens": 3, "outputTokens": 4, "totalTokens": 7}
    agent = ScriptedAgent(Think("hm"), Say("a"), Tool("ls"), Say("b"), Stop("max_tokens", usage))
    async with open_client(agent) as client:
        response = await client.prompt("go").call()
    assert response.content == "ab"
    assert response.completion == Completed("max_tokens", harness.TokenUsage(3, 4, 7))
    assert response.completion.reason is harness.StopReason.MAX_TOKENS


async def test_every_kind_of_event_arrives_in_order(autojump_clock):
    diff = {"type": "diff", "path": "/a", "oldText": None, "newText": "x"}
    output = {"type": "content", "content": {"type": "text", "text": "wrote"}}
    call = {"toolCallId": "1", "title": "Write", "name": "write", "kind": "edit"}
    image = {"type": "image", "mimeType": "image/png", "data": "aGk="}
    choices = [{"group": "g", "name": "G", "options": [{"value": "m", "name": "M"}]}]
    option = {"id": "model", "name": "Model", "currentValue": "m", "options": choices}
    cost = {"amount": 3, "currency": "EUR"}
    updates = [
        {"sessionUpdate": "agent_message_chunk", "content": image},
        {"sessionUpdate": "tool_call", **call, "rawInput": {}, "locations": [{"path": "/a"}]},
        {"sessionUpdate": "tool_call_update", "toolCallId": "1", "status": "in_progress"},
        {"sessionUpdate": "tool_call_update", "toolCallId": "1", "content": [diff, output]},
        {"sessionUpdate": "plan", "entries": [{"content": "do", "status": "completed"}]},
        {"sessionUpdate": "config_option_update", "configOptions": [option]},
        {"sessionUpdate": "current_mode_update", "currentModeId": "plan"},
        {"sessionUpdate": "usage_update", "used": 1, "size": 2, "cost": cost},
    ]
    async with open_client(ScriptedAgent(Think("t"), Say("a"), *map(Update, updates))) as client:
        events = await events_of(client.prompt("go"))
    assert events == [
        harness.Thought("t"),
        Text("a"),
        harness.Attachment("image", "image/png", data=b"hi"),
        harness.ToolCallStarted("1", "Write", "edit", "write", {}, (harness.Location("/a"),)),
        harness.ToolCallUpdated("1", "in_progress"),
        harness.ToolCallUpdated("1", "in_progress", "wrote", (harness.Diff("/a", None, "x"),)),
        harness.PlanUpdated((harness.PlanEntry("do", "completed"),)),
        harness.ConfigChanged((harness.ConfigOption("model", "Model", None, "m", ("m",)),)),
        harness.ModeChanged("plan"),
        harness.UsageUpdated(1, 2, harness.Cost(3.0, "EUR")),
        Completed("end_turn"),
    ]
    assert [event.terminal for event in events] == [False] * 10 + [True]


async def test_a_prompt_is_immutable_and_sends_nothing_until_it_runs(autojump_clock):
    agent = ScriptedAgent()
    async with open_client(agent) as client:
        base = client.prompt("one")
        longer = base.user("two").options(harness.Options(timeout=5), model="large")
        longer.stream()
        await trio.sleep(1)
        assert agent.starts == 0
        assert (await longer.call()).content == "one\ntwo"
        assert (await base.call()).content == "one"


async def test_an_error_comes_after_what_was_sent(autojump_clock):
    async with open_client(ScriptedAgent(Say("half"), Fail("no", 529, {"a": 1}))) as client:
        text, end = await events_of(client.prompt("go"))
        assert (text, end.cause.code, end.cause.data) == (Text("half"), 529, {"a": 1})
        with pytest.raises(harness.AgentError, match="no") as raised:
            await say(client, "go")
        assert raised.value.partial == "half"
        async with client.prompt("go").stream() as turn:
            content = turn.content()
            assert await anext(content) == "half"
            with pytest.raises(harness.AgentError):
                await anext(content)


async def by_cancel(prompt):
    async with prompt.stream() as turn:
        await anext(turn)
        turn.cancel()
        assert [failure(event) async for event in turn] == [harness.TurnCancelled]


async def by_leaving(prompt):
    async with prompt.stream() as turn:
        await anext(turn)
    assert failure(turn.outcome) is harness.TurnCancelled


async def by_scope(prompt):
    with trio.move_on_after(0.5) as scope:
        await prompt.call()
    assert scope.cancelled_caught


async def by_timeout(prompt):
    with pytest.raises(harness.TurnTimeout) as raised:
        await prompt.options(timeout=0.5).call()
    assert raised.value.partial == "old" * 500


@pytest.mark.parametrize("end_early", [by_cancel, by_leaving, by_scope, by_timeout])
async def test_an_early_end_frees_the_caller_at_once_and_the_session_later(
    autojump_clock, end_early
):
    slow_to_stop = OnCancel([Say("late"), Sleep(0.9), Say("later")])
    agent = usual_agent().on("old", slow_to_stop, Say("old", repeat=500), Sleep())
    async with open_client(agent) as client:
        await end_early(client.prompt("old").session("s"))
        ended = trio.current_time()
        assert ended <= 0.5
        with pytest.raises(harness.SessionBusy):
            await client.prompt("x").session("s").wait_if_busy(0).call()
        assert await say(client, "new") == "new"
        assert trio.current_time() == ended + 0.9
    assert len(agent.params("session/cancel")) == 1


async def test_cancelling_one_wait_loses_nothing(autojump_clock):
    async with open_client(ScriptedAgent(Sleep(2), Say("a"))) as client:
        async with client.prompt("go").stream() as turn:
            with trio.move_on_after(1):
                await anext(turn)
            await trio.sleep(2)
            with trio.CancelScope() as scope:
                scope.cancel()
                await anext(turn)
            turn.cancel()  # Too late: the answer is whole.
            assert [event async for event in turn] == [Text("a"), Completed("end_turn")]


async def test_a_missed_cancel_is_repeated(autojump_clock):
    agent = usual_agent().on("deaf", IgnoreCancels(1), Say("x"), Sleep())
    async with open_client(agent) as client:
        await by_leaving(client.prompt("deaf").session("s"))
        assert await say(client, "recall") == "deaf"
        assert (trio.current_time(), agent.starts) == (1, 1)


async def test_an_ignored_cancel_moves_the_session_to_a_fresh_process(autojump_clock):
    agent = usual_agent().on("deaf", IgnoreCancels(), Say("x", repeat=math.inf, pause=0.1))
    agent.on("long", Sleep(20), Say("done"))
    async with open_client(agent, pool=harness.Pool(max_processes=1)) as client:
        await say(client, "first")
        await say(client, "hello", "idle")
        async with client.prompt("long").session("other").stream() as other:
            await by_leaving(client.prompt("deaf").session("s"))
            assert await say(client, "recall") == "first | deaf"
            assert (trio.current_time(), agent.running) == (5, 2)
            assert len(agent.params("session/cancel")) == 5
            assert [text async for text in other.content()] == ["done"]
        await trio.sleep(1)
        assert agent.running == 1
        assert await say(client, "recall", "idle") == "hello"


async def test_a_stuck_process_stays_for_a_conversation_that_cannot_move(autojump_clock):
    agent = usual_agent(operations=[]).on("deaf", IgnoreCancels(), Say("x"), Sleep())
    async with open_client(agent) as client:
        await say(client, "hello", "keeps")
        await say(client, "first")
        await by_leaving(client.prompt("deaf").session("s"))
        with pytest.raises(harness.SessionLost, match="neither resume nor load"):
            await say(client, "recall")
        assert await say(client, "recall") == ""
        assert await say(client, "recall", "keeps") == "hello"
        await client.sessions.close("keeps")
        await trio.sleep(1)
        assert agent.running == 1


async def test_no_approval_follows_a_cancel(autojump_clock):
    decide = trio.Event()

    async def approve(request):
        await decide.wait()
        return True

    again = ask_and_go_on()
    agent = ScriptedAgent(OnCancel([again]), Ask("rm"))
    async with open_client(agent, permissions=approve) as client:
        async with client.prompt("go").stream():
            await trio.sleep(1)
            decide.set()
        await trio.sleep(1)
    assert methods(agent)[3:6] == ["session/cancel", "answer", "answer"]
    assert [answer["result"] for answer in answers(agent)] == [CANCELLED, CANCELLED]


async def test_a_callback_that_will_not_stop_holds_up_no_turn(autojump_clock):
    async def stubborn(request):
        with trio.CancelScope(shield=True):
            await trio.sleep(100)
        return True

    agent = usual_agent().on("ask", Ask("rm"))
    async with open_client(agent, permissions=stubborn) as client:
        with pytest.raises(harness.TurnTimeout):
            await say(client, "ask", timeout=1)
        assert await say(client, "next") == "next"
        assert trio.current_time() == 1


async def test_text_behind_the_answer_joins_no_turn(autojump_clock):
    agent = usual_agent().on("first", Say("a"), Stop(), Say("behind"))
    async with (
        open_client(agent) as client,
        client.prompt("first").session("s").stream() as first,
        client.prompt("second").session("s").stream() as second,
    ):
        assert [text async for text in first.content()] == ["a"]
        assert [text async for text in second.content()] == ["second"]


async def test_what_comes_between_turns_still_updates_the_session(autojump_clock):
    late = [
        {"sessionUpdate": "session_info_update", "title": "A title"},
        {"sessionUpdate": "current_mode_update", "currentModeId": "plan"},
        {"sessionUpdate": "usage_update", "used": 5, "size": 9},
        {"sessionUpdate": "notice", "severity": "error", "title": "MCP", "description": "down"},
    ]
    async with open_client(ScriptedAgent(Stop(), chunk("late"), *map(Update, late))) as client:
        assert await say(client, "go") == ""
        [session] = client.sessions.opened()
        assert (session.title, session.context_used) == ("A title", 5)
        assert session.configuration.applied("mode") == "plan"
        assert client.notices() == [harness.Notice("MCP: down", "error")]


async def test_turns_run_in_order_of_arrival(autojump_clock):
    agent = usual_agent().on("wait", Sleep(1))
    async with open_client(agent) as client, trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(say, client, f"wait {number}")
            await trio.testing.wait_all_tasks_blocked()
        assert client.statistics() == harness.Statistics(1, 1, 1, 19)
    sent = [params["prompt"][0]["text"] for params in agent.params("session/prompt")]
    assert sent == [f"wait {number}" for number in range(20)]


async def test_a_turn_in_line_keeps_its_deadline_while_nobody_iterates_it(autojump_clock):
    agent = usual_agent()
    async with open_client(agent) as client, client.prompt("hang").session("s").stream():
        in_line = client.prompt("x").session("s")
        async with (
            in_line.options(timeout=2).stream() as timed,
            in_line.wait_if_busy(1).stream() as impatient,
        ):
            await trio.sleep(1.5)
            assert (timed.outcome, failure(impatient.outcome)) == (None, harness.SessionBusy)
            await trio.sleep(1)
            assert failure(timed.outcome) is harness.SessionBusy
        assert methods(agent)[2:] == ["session/prompt"]


@pytest.mark.parametrize("step", ["initialize", "session/new", "session/set_config_option"])
async def test_a_deadline_does_not_cancel_the_opening(autojump_clock, step):
    agent = usual_agent().before(step, Sleep(10))
    async with open_client(agent, model="large") as client:
        with pytest.raises(harness.TurnTimeout):
            await say(client, "never sent", timeout=1)
        assert trio.current_time() == 1
        response = await client.prompt("options").session("s").wait_if_busy(0).call()
        assert (response.content, trio.current_time()) == ("large work", 10)
    assert methods(agent).count("session/new") == methods(agent).count("session/prompt") == 1
    assert "session/cancel" not in methods(agent)


async def test_idle_timeout_counts_only_the_agents_silence(autojump_clock):
    async def think_it_over(request):
        await trio.sleep(100)
        return True

    agent = ScriptedAgent(Say("a", repeat=3, pause=9), Ask("rm"), Sleep(9), Tool("ls"), Sleep())
    async with open_client(agent, idle_timeout=10, permissions=think_it_over) as client:
        with pytest.raises(harness.TurnTimeout, match="silent for 10 s"):
            await say(client, "go")
        assert trio.current_time() == 27 + 100 + 9 + 10
        with pytest.raises(harness.TurnTimeout, match="did not finish in 20 s"):
            await say(client, "go", timeout=20)


async def test_services_run_in_the_clients_context_and_callbacks_in_their_turns(autojump_clock):
    who, seen = contextvars.ContextVar("who"), []

    class Watching(ScriptedAgent):
        def connect(self, settings):
            seen.append(who.get())
            return super().connect(settings)

    async def decide(request):
        seen.append(who.get())
        return False

    who.set("client")
    async with open_client(Watching(Ask("rm")), permissions=decide) as client:
        for name in ("first", "second"):
            who.set(name)
            await say(client, "go")
    assert seen == ["client", "first", "second"]


async def test_a_failing_observer_harms_no_turn(autojump_clock, caplog):
    class Broken(harness.TurnObserver):
        def event(self, event):
            raise RuntimeError("broken observer")

    async with open_client(ScriptedAgent(), observer=lambda info: Broken()) as client:
        assert await say(client, "hello") == "hello"
    assert "broken observer" in caplog.text


async def test_an_exception_from_the_block_comes_out_as_itself(autojump_clock):
    before, agent = all_tasks(), usual_agent()
    with pytest.raises(KeyError) as raised:
        async with open_client(agent) as client, client.prompt("hang").stream() as turn:
            await anext(turn)
            try:
                int("x")
            except ValueError:
                raise KeyError("mine")  # noqa: B904
    assert isinstance(raised.value.__context__, ValueError)
    assert (all_tasks(), agent.running) == (before, 0)


async def test_an_outer_cancel_stops_things_in_order(autojump_clock):
    agent, outcomes = usual_agent(), []

    async def outlive_the_client(prompt):
        with trio.CancelScope(shield=True):
            outcomes.append((await events_of(prompt))[-1])

    async with trio.open_nursery() as nursery:
        with trio.move_on_after(1) as scope:
            async with open_client(agent) as client:
                for _ in range(3):
                    nursery.start_soon(outlive_the_client, client.prompt("hang").session("s"))
                await trio.sleep_forever()
    assert scope.cancelled_caught
    assert list(map(failure, outcomes)) == [harness.TurnCancelled] * 3
    assert methods(agent)[2:] == ["session/prompt", "session/cancel"]


async def test_misuse_is_a_clear_error(autojump_clock):
    async with open_client(usual_agent()) as client:
        async with client.prompt("hang").stream() as turn, trio.open_nursery() as nursery:
            await anext(turn)
            nursery.start_soon(anext, turn)
            await trio.sleep(1)
            with pytest.raises(trio.BusyResourceError, match="another task"):
                await anext(turn)
            turn.cancel()
    assert isinstance(turn.outcome, Failed)
    assert not client.is_alive()
    for use in (client.prompt("x").call, client.harness_info, client.sessions.list):
        with pytest.raises(trio.ClosedResourceError, match="client is closed"):
            await use()
