"""Agents that misbehave, in memory. Those that need a real process are in test_child.py."""

import json
import math

import pytest
import trio

import harness
from harness import Completed, Text, open_client
from harness._values.limits import MIB
from harness.testing import (
    Answer,
    Ask,
    Call,
    Fail,
    Say,
    ScriptedAgent,
    Sleep,
    Stop,
    Think,
    Update,
    Write,
)

from ..helpers import answers, ask_and_go_on, events_of, failure, say, usual_agent


async def events_from(*steps, **settings):
    async with open_client(ScriptedAgent(*steps), **settings) as client:
        return await events_of(client.prompt("go"))


def line(**message):
    return Write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


async def test_a_banner_is_a_notice(autojump_clock):
    agent = usual_agent().before("initialize", Write(b'Welcome!\r\n\n{"level": "info"}\n42\n'))
    async with open_client(agent) as client:
        assert await say(client, "hi") == "hi"
        assert [notice.text for notice in client.notices()] == [
            "Welcome!",
            '{"level": "info"}',
            "42",
        ]


async def test_notices_are_bounded(autojump_clock):
    noise = b"".join(b"%d" % number + b"x" * 9000 + b"\n" for number in range(1000))
    async with open_client(ScriptedAgent(Write(noise))) as client:
        await say(client, "go")
        assert [len(notice.text) for notice in client.notices()] == [2000] * 200


@pytest.mark.parametrize(
    ("chunks", "texts"),
    [
        (["a\ud83d", "\ude00b"], ["a", "😀b"]),
        (["\ud83d", "", "\ude00\ud83d", "\ude01"], ["😀", "😁"]),
        (["\ud83d", "plain"], ["\ufffdplain"]),
        (["\ude00a", "b\ud83d"], ["\ufffda", "b", "\ufffd"]),
    ],
)
async def test_a_character_cut_in_two_is_whole(autojump_clock, chunks, texts):
    assert (await events_from(*map(Say, chunks)))[:-1] == list(map(Text, texts))


async def test_every_string_can_be_encoded(autojump_clock):
    call = {"toolCallId": "\ud800", "title": "\ud800", "rawInput": {"\udc00": ["\ud800"]}}
    steps = [
        Think("\ud83d"),
        Say("x"),
        Think("\ude00"),
        Update({"sessionUpdate": "tool_call", **call}),
    ]
    text, thought, started, end = await events_from(*steps, Fail("\ud800"))
    assert (text, thought) == (Text("x"), harness.Thought("😀"))
    assert (started.title, started.input) == ("\ufffd", {"\ufffd": ["\ufffd"]})
    assert str(end.cause) == "\ufffd"


async def test_the_unknown_and_null_do_not_stop_a_turn(autojump_clock):
    call = {"toolCallId": "1", "title": None, "kind": "teleport", "locations": [None, {"path": 1}]}
    updates = [
        {"sessionUpdate": "from_the_future"},
        {"sessionUpdate": "agent_message_chunk", "content": None},
        {"sessionUpdate": "usage_update", "used": None, "size": 1},
        {"sessionUpdate": "tool_call", **call},
        {"sessionUpdate": "plan", "entries": [{"content": "a", "status": None}, None]},
    ]
    assert await events_from(
        *map(Update, updates), Answer({"stopReason": "new", "usage": None})
    ) == [
        harness.ToolCallStarted("1", "", "teleport"),
        harness.PlanUpdated((harness.PlanEntry("a"),)),
        Completed("new"),
    ]


async def test_a_null_result_is_an_empty_one(autojump_clock):
    agent = usual_agent().before("session/set_config_option", Answer(None))
    async with open_client(agent.before("session/delete", Answer(None)), mode="plan") as client:
        session = await client.open_session("s")
        assert session.configuration.applied("mode") == "plan"
        await client.sessions.delete(session.id)


@pytest.mark.parametrize("id", [0, "0", "", None, 1.5, 2**70, "\ud800"])
@pytest.mark.parametrize("method", ["no/such", "terminal/create"])
async def test_a_request_that_was_not_offered_is_refused_with_its_own_id(
    autojump_clock, id, method
):
    agent = ScriptedAgent(line(id=id, method=method, params={}), Sleep(1))
    async with open_client(agent) as client:
        await say(client, "go")
    [answer] = answers(agent)
    assert (answer["id"], type(answer["id"]), answer["error"]["code"]) == (id, type(id), -32601)


@pytest.mark.parametrize(
    ("code", "kind"),
    [(500, harness.AgentError), (401, harness.AuthRequired), (-32000, harness.AuthRequired)],
)
async def test_an_error_keeps_its_code(autojump_clock, code, kind):
    [end] = await events_from(Fail(code=code))
    assert (failure(end), end.cause.code) == (kind, code)


async def test_updates_before_the_answer_that_names_their_session_apply_to_it(autojump_clock):
    title = Update({"sessionUpdate": "session_info_update", "title": "early"})
    async with open_client(usual_agent().before("session/new", title, Say("hi"))) as client:
        assert await say(client, "go") == "go"
        assert client.sessions.opened()[0].title == "early"


async def test_more_of_an_old_message_stays_out_of_the_next_turn(autojump_clock):
    old = Say("old", message_id="m1")
    call = {"toolCallId": "c1", "title": "ls"}
    more = Update({"sessionUpdate": "tool_call_update", **call})
    ask = ask_and_go_on(call)
    agent = ScriptedAgent(old, more, ask, Say("new", message_id="m2"), old, Sleep(1))
    agent.on("first", old, Update({"sessionUpdate": "tool_call", **call}))
    async with open_client(agent, permissions="allow-all") as client:
        assert await say(client, "first") == "old"
        events = await events_of(client.prompt("second").session("s"))
        assert events == [Text("new"), Completed("end_turn")]
        assert answers(agent)[0]["result"] == {"outcome": {"outcome": "cancelled"}}
        agent.kill()
        await trio.sleep(1)
        assert await say(client, "first") == "old"  # A new process counts from the start again.


async def test_a_tool_call_is_started_before_it_is_updated(autojump_clock):
    update = {"sessionUpdate": "tool_call_update", "toolCallId": "1", "status": "in_progress"}
    assert await events_from(Update(update)) == [
        harness.ToolCallStarted("1", ""),
        harness.ToolCallUpdated("1", "in_progress"),
        Completed("end_turn"),
    ]


async def test_cancelled_from_an_agent_that_we_did_not_cancel_is_a_completion(autojump_clock):
    assert await events_from(Stop("cancelled")) == [Completed("cancelled")]


async def test_a_withdrawn_request_cancels_its_callback(autojump_clock):
    cancelled_at = []

    async def decide(request):
        try:
            await trio.sleep_forever()
        finally:
            cancelled_at.append(trio.current_time())

    withdraw = line(method="$/cancel_request", params={"requestId": 0})
    ask = ask_and_go_on()
    agent = ScriptedAgent(ask, Sleep(1), withdraw, withdraw, Sleep(1))
    async with open_client(agent, permissions=decide) as client:
        await say(client, "go")
    assert (cancelled_at, len(answers(agent))) == ([1], 1)


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [(["allow_always", "allow_once"], "allow_once"), (["allow_always"], None)],
)
async def test_a_grant_is_never_widened(autojump_clock, offered, chosen):
    async def allow(request):
        return True

    agent = ScriptedAgent(Ask("rm", options=offered))
    async with open_client(agent, permissions=allow) as client:
        await say(client, "go")
    assert answers(agent)[0]["result"]["outcome"].get("optionId") == chosen


async def test_a_callback_that_raises_refuses_its_request(autojump_clock, caplog):
    async def broken(request):
        raise RuntimeError("my bug")

    ask = Ask("rm", allowed=[Say("did")], refused=[Say("did not")])
    assert Text("did not") in await events_from(ask, permissions=broken)
    assert "my bug" in caplog.text


@pytest.mark.parametrize(
    ("method", "step", "named"),
    [
        ("initialize", Sleep(), "did not answer initialize in 60 s"),
        ("initialize", Answer({"protocolVersion": 2}), "initialize with protocol version 2"),
        ("initialize", Fail(), "initialize"),
        ("session/new", Sleep(), "did not answer session/new in 60 s"),
        ("session/new", Answer({}), "session/new without a session id"),
    ],
)
async def test_a_failed_opening_names_its_step_and_leaves_nothing(
    autojump_clock, method, step, named
):
    agent = usual_agent().before(method, step)
    pool = harness.Pool(max_processes=1, sessions_per_process=1)
    async with open_client(agent, pool=pool) as client:
        with pytest.raises(harness.AgentUnavailable, match=named):
            await say(client, "x")
        await trio.sleep(1)
        assert client.statistics().sessions == 0
        agent.before(method)
        assert await say(client, "x", "other") == "x"
        assert agent.running == 1


async def test_a_flood_costs_only_the_turn_that_does_not_keep_up(autojump_clock):
    agent = usual_agent().on("flood", Say("x" * 10_000, repeat=math.inf))
    async with open_client(agent) as client:
        async with client.prompt("flood").session("s").stream() as slow:
            assert await say(client, "meanwhile", "other") == "meanwhile"
            assert slow.outcome is None
            await trio.sleep(1)
            assert [failure(event) async for event in slow] == [harness.LimitExceeded]
        with pytest.raises(harness.LimitExceeded, match="64 MiB of text"):
            await say(client, "flood")
        assert await say(client, "after") == "after"
    assert agent.starts == 1


async def test_the_overhead_of_small_events_is_counted(autojump_clock):
    async with open_client(ScriptedAgent(Say("x", repeat=600_000))) as client:
        async with client.prompt("go").stream() as turn:
            await trio.sleep(1)
    assert failure(turn.outcome) is harness.LimitExceeded


async def test_a_consumer_that_keeps_up_has_no_limit(autojump_clock):
    async with open_client(ScriptedAgent(Say("x" * MIB, repeat=80, pause=1))) as client:
        async with client.prompt("go").stream() as turn:
            assert sum([len(text) async for text in turn.content()]) == 80 * MIB


async def test_open_requests_are_bounded(autojump_clock):
    async def never(request):
        await trio.sleep_forever()

    ask = ask_and_go_on()
    events = await events_from(*[ask] * 1001, Sleep(), permissions=never)
    assert list(map(failure, events)) == [harness.LimitExceeded]


async def test_a_prompt_past_the_limit_is_refused_and_the_session_goes_on(autojump_clock):
    async with open_client(usual_agent()) as client:
        for _ in ("a new session", "an open one"):
            with pytest.raises(harness.LimitExceeded):
                await say(client, "x" * 65 * MIB)
            assert await say(client, "fine") == "fine"


async def test_a_json_log_line_is_not_an_answer(autojump_clock):
    log = b"".join(b'{"level":"info","id":%d,"msg":"working"}\n' % id for id in range(1, 6))
    agent = usual_agent().on("logs", Write(log), Sleep(1), Say("the answer"))
    async with open_client(agent) as client:
        assert await say(client, "logs") == "the answer"
        assert any("working" in notice.text for notice in client.notices())


async def test_early_updates_survive_a_full_process_opening_at_once(autojump_clock):
    title = Update({"sessionUpdate": "session_info_update", "title": "early"})
    usage = Update({"sessionUpdate": "usage_update", "used": 1, "size": 2})
    commands = Update({"sessionUpdate": "available_commands_update", "availableCommands": []})
    agent = usual_agent().before("session/new", title, usage, commands, Sleep(1))
    async with open_client(agent) as client:
        async with trio.open_nursery() as nursery:
            for number in range(32):
                nursery.start_soon(client.open_session, f"s{number}")
        assert [session.title for session in client.sessions.opened()] == ["early"] * 32


async def test_refused_requests_count_towards_a_turns_memory(autojump_clock):
    call = {"toolCallId": "1", "kind": "edit", "rawInput": {"content": "x" * 2**20}}
    options = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
    ask = Call("session/request_permission", {"toolCall": call, "options": options})
    async with open_client(ScriptedAgent(*[ask] * 80)) as client:
        async with client.prompt("go").stream() as turn:
            async for _ in turn:
                pass
        assert sum(len(str(request.input)) for request in turn.refused) <= 65 * 2**20


@pytest.mark.parametrize("status", ["pending", "completed"])
async def test_tool_calls_count_for_all_that_is_kept_of_them(autojump_clock, status):
    calls = [
        Update({"sessionUpdate": "tool_call", "toolCallId": f"{n}" + "x" * MIB, "status": status})
        for n in range(70)
    ]
    async with open_client(ScriptedAgent(*calls)) as client:
        with pytest.raises(harness.LimitExceeded):
            await say(client, "go")


async def test_small_values_count_for_their_size_in_memory(autojump_clock):
    call = {"sessionUpdate": "tool_call", "rawInput": [{}] * 200_000}  # 600 kB, and 14 MB decoded.
    events = await events_from(*(Update(call | {"toolCallId": str(n)}) for n in range(6)))
    assert failure(events[-1]) is harness.LimitExceeded


async def test_open_requests_count_towards_a_turns_memory(autojump_clock):
    async def never(request):
        await trio.sleep_forever()

    ask = ask_and_go_on({"toolCallId": "1", "title": "x" * MIB})
    events = await events_from(*[ask] * 70, Sleep(), permissions=never)
    assert list(map(failure, events)) == [harness.LimitExceeded]


async def test_a_history_past_the_limit_fails_its_load_and_nothing_else(autojump_clock):
    agent = usual_agent().before("session/load", Say("x" * MIB, repeat=70))
    async with open_client(agent) as client:
        id = (await client.open_session("a")).id
        await client.sessions.close("a")
        with pytest.raises(harness.LimitExceeded):
            await client.sessions.load("b", id)
        assert (await client.sessions.resume("b", id)).id == id
