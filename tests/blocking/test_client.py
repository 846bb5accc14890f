import asyncio
import concurrent.futures
import contextvars
import inspect
import json
import math
import queue
import threading
import time
import typing

import pytest
import trio

import harness
from harness import Completed, Failed, Text, TurnCancelled, blocking
from harness._engine import output as engine_output
from harness.testing import Ask, Call, Exit, Fail, Recall, Say, ScriptedAgent, Sleep

from ..docs import example

PATIENCE = 30


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def agent():
    return (
        ScriptedAgent()
        .on("hang", Say("so far"), Sleep())
        .on("burst", Say("x", repeat=50), Sleep())
        .on("recall", Recall())
        .on("ask", Ask("rm", allowed=[Say("allowed")], refused=[Say("refused")]))
    )


@pytest.fixture
def client(agent):
    with blocking.open_client(agent) as client:
        yield client


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.mark.parametrize("name", ["Client", "Prompt", "Sessions", "Turn"])
def test_mirrors_the_trio_class(name):
    def shape(member):
        if isinstance(member, property):
            return "property"
        return [(p.name, p.kind, p.default) for p in inspect.signature(member).parameters.values()]

    theirs = {key: value for key, value in vars(getattr(harness, name)).items() if key[0] != "_"}
    ours = vars(getattr(blocking, name))
    assert {key: shape(ours[key]) for key in theirs} == {
        key: shape(value) for key, value in theirs.items()
    }


def test_builder_and_call(client, agent):
    prompt = client.prompt().session("a").principal("ann").wait_if_busy(5).options(model="large")
    assert prompt.user("one").user("two").call().content == "one\ntwo"
    assert prompt.user("recall").call().content == "one\ntwo"
    assert client.prompt("recall").session("a").call().content == ""
    assert agent.params("session/set_config_option")[0]["value"] == "large"


def test_attachments_and_typed_answers(client, agent):
    class Verdict(typing.TypedDict):
        safe: bool

    agent.on("judge", Say('{"safe": true}'))
    prompt = client.prompt("judge").attach(b"\x89PNG", mime_type="image/png")
    assert prompt.call(output=Verdict).output == {"safe": True}
    assert prompt.submit(output=Verdict).result(PATIENCE).output == {"safe": True}
    assert agent.params("session/prompt")[0]["prompt"][1]["mimeType"] == "image/png"


def test_a_plain_function_answers_questions(agent):
    form = {"mode": "form", "message": "Name?", "requestedSchema": {"type": "object"}}
    agent.on("form", Call("elicitation/create", form))
    with blocking.open_client(agent, on_question=lambda asked: {"name": asked.message}) as client:
        answer = json.loads(client.prompt("form").call().content)
    assert answer == {"action": "accept", "content": {"name": "Name?"}}


def test_failures_come_out_as_themselves(client, agent):
    agent.on("fail", Say("half"), Fail("no", 429))
    with pytest.raises(harness.AgentError) as raised:
        client.prompt("fail").call()
    assert (raised.value.code, raised.value.partial) == (429, "half")
    with client.prompt("fail").stream() as turn, pytest.raises(harness.AgentError):
        list(turn.content())
    with pytest.raises(ValueError, match="empty"):
        client.prompt(" ").call()
    with pytest.raises(ValueError, match="empty"), client.prompt(" ").stream():
        pass


def test_bad_settings_leave_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match="did you mean 'timeout'"):
        blocking.open_client(ScriptedAgent(), timout=1)
    assert not [t for t in set(threading.enumerate()) - before if t.name == "harness.blocking"]


def test_sessions_and_information(client):
    sessions = client.sessions
    client.prompt("one").session("a").call()
    id = client.open_session("a").id
    assert sessions.supports(harness.Operation.LOAD)
    assert sessions.names() == {"a": id}
    assert client.scoped("other").sessions.names() == {}
    fork = sessions.fork("a", "b")
    assert [session.name for session in sessions.opened()] == ["a", "b"]
    sessions.close("a")
    assert sessions.load("c", id) == [harness.UserText("one"), Text("one")]
    sessions.close("c")
    assert sessions.resume("d", id).id == id
    sessions.delete(id)
    assert [stored.id for stored in sessions.list()] == [fork.id]
    client.scoped("other").close()
    assert (client.harness_info().name, client.protocol_version()) == ("scripted", 1)
    assert (client.is_alive(), client.notices(), client.statistics().processes) == (True, [], 1)


def test_a_long_stream_keeps_its_order(client, agent):
    agent.on("count", *(Say(str(n), repeat=100) for n in range(400)))
    with client.prompt("count").stream() as turn:
        *texts, last = turn
    assert texts == [Text(str(n)) for n in range(400) for _ in range(100)]
    assert last == turn.outcome == Completed("end_turn")
    assert list(turn) == []


def test_cancel_drops_what_the_thread_has_fetched(client, agent):
    with client.prompt("burst").stream() as turn:
        assert next(turn) == Text("x")
        assert turn._batch
        turn.cancel()
        [last] = turn
    assert isinstance(last.cause, TurnCancelled)
    until(lambda: agent.params("session/cancel"))


def test_timeout_drops_it_too(client):
    client.open_session("a")
    with client.prompt("burst").session("a").options(timeout=1).stream() as turn:
        next(turn)
        until(lambda: turn.outcome)
        [last] = turn
    assert isinstance(last.cause, harness.TurnTimeout)


@pytest.mark.parametrize(("end", "outcome"), [(Sleep(0), Completed), (Exit(), Failed)])
def test_a_turn_that_the_agent_ended_loses_nothing(client, agent, end, outcome):
    agent.on("go", Say("a", repeat=5), Sleep(0.05), Say("b", repeat=5), end)
    with client.prompt("go").stream() as turn:
        first = next(turn)
        until(lambda: turn.outcome)
        turn.cancel()
    client.close()
    *rest, last = turn
    assert [first, *rest] == [Text("a")] * 5 + [Text("b")] * 5
    assert type(last) is outcome


def test_a_slow_thread_meets_the_engines_limit(client, agent, monkeypatch):
    monkeypatch.setattr(engine_output, "TURN_BYTES", 2**20)
    agent.on("flood", Say("first"), Sleep(0.05), Say("x" * 1000, repeat=math.inf))
    with client.prompt("flood").stream() as turn:
        next(turn)
        until(lambda: turn.outcome)
        *kept, last = turn
    assert isinstance(last.cause, harness.LimitExceeded)
    assert len(kept) < 1100


def test_leaving_the_block_ends_the_turn(client, agent):
    with pytest.raises(KeyError), (stream := client.prompt("hang").session("a").stream()) as turn:
        next(turn)
        raise KeyError
    assert isinstance(turn.outcome.cause, TurnCancelled)
    assert client.prompt("next").session("a").call().content == "next"
    assert len(agent.params("session/cancel")) == 1
    with pytest.raises(RuntimeError, match="runs once"), stream:
        pass


def test_another_thread_may_cancel_but_not_iterate(client, threads):
    with client.prompt("hang").stream() as turn:
        next(turn)
        waiting = threads.submit(next, turn)
        until(lambda: turn._turn._waiting)
        with pytest.raises(trio.BusyResourceError):
            next(turn)
        turn.cancel()
        assert isinstance(waiting.result(PATIENCE).cause, TurnCancelled)


def test_threads_get_their_own_answers(client, threads):
    def ask(n):
        with client.prompt(str(n)).session(f"s{n % 3}").stream() as turn:
            return "".join(turn.content())

    assert list(threads.map(ask, range(200))) == [str(n) for n in range(200)]


def test_cancelling_a_future_ends_its_turn(client, agent):
    assert client.prompt("hi").submit().result(PATIENCE).content == "hi"
    future = client.prompt("hang").submit()
    until(lambda: len(agent.params("session/prompt")) == 2)
    assert future.cancel()
    assert concurrent.futures.wait([future], PATIENCE).done
    until(lambda: agent.params("session/cancel"))


def test_close_ends_the_turns_of_other_threads_without_waiting_for_them(client, agent, threads):
    stuck = client.prompt("hang").stream().__enter__()
    calling = threads.submit(client.prompt("hang").call)
    with client.prompt("hang").stream() as turn:
        next(turn)
        iterating = threads.submit(list, turn)
        until(lambda: len(agent.params("session/prompt")) == 3)
        client.close()
    assert isinstance(calling.exception(PATIENCE), TurnCancelled)
    assert isinstance(iterating.result(PATIENCE)[-1].cause, TurnCancelled)
    assert [type(event.cause) for event in stuck] == [TurnCancelled]
    assert (agent.running, client._loop._thread.is_alive()) == (0, False)


def test_use_after_close(client):
    prompt = client.prompt("hi")
    client.close()
    for use in [
        prompt.call,
        prompt.stream().__enter__,
        prompt.submit().result,
        client.sessions.list,
        client.harness_info,
    ]:
        with pytest.raises(trio.ClosedResourceError, match="client is closed"):
            use()
    client.sessions.close("a")
    assert (client.is_alive(), client.statistics().processes) == (False, 0)


def test_calls_that_race_with_close_all_return(agent, threads):
    def keep_calling(client):
        with pytest.raises((TurnCancelled, trio.ClosedResourceError)):
            while True:
                client.prompt("hi").call()
                with client.prompt("hi").stream() as turn:
                    assert list(turn)[-1].terminal

    for _ in range(20):
        with blocking.open_client(agent) as client:
            callers = [threads.submit(keep_calling, client) for _ in range(4)]
            client.prompt("hi").call()
        for caller in callers:
            caller.result(PATIENCE)


async def allow(request):
    return True


@pytest.mark.parametrize(
    "callback",
    [allow, lambda request: allow(request), lambda _: True, harness.Policy(lambda _: True)],
)
def test_callbacks_may_be_plain_or_async(agent, callback):
    with blocking.open_client(agent, harness.Settings(permissions=callback)) as client:
        assert client.prompt("ask").call().content == "allowed"


def test_a_plain_callback_has_the_callers_context_and_may_use_the_client(agent):
    user = contextvars.ContextVar("user")

    def decide(request):
        return client.prompt(user.get()).call().content == "ann"

    with blocking.open_client(agent, permissions=decide) as client:
        user.set("ann")
        assert client.prompt("ask").call().content == "allowed"
        user.set("bob")
        with client.prompt("ask").stream() as turn:
            assert list(turn.content()) == ["refused"]
        assert [request.title for request in turn.refused] == ["rm"]


def test_a_stuck_callback_holds_up_nothing_and_its_late_answer_is_dropped(agent):
    asked, answers = threading.Event(), queue.Queue()

    def decide(request):
        asked.set()
        return answers.get(timeout=PATIENCE)

    with blocking.open_client(agent, permissions=decide) as client:
        with client.prompt("ask").session("a").stream():
            assert asked.wait(PATIENCE)
        assert client.prompt("next").session("a").call().content == "next"
    answers.put(True)
    results = [message["result"] for message in agent.received if "result" in message]
    assert results == [{"outcome": {"outcome": "cancelled"}}]


def test_blocking_on_the_clients_own_thread_is_an_error(agent):
    async def decide(request):
        with pytest.raises(RuntimeError, match="own thread"):
            client.prompt("hi").call()
        return client.is_alive()

    with blocking.open_client(agent, permissions=decide) as client:
        assert client.prompt("ask").call().content == "allowed"


def test_asyncio_example(agent, capsys):
    agent.on("Refactor", Sleep()).on("Explain", Say("It builds."), Sleep())
    with blocking.open_client(agent) as client:
        client.open_session("warm")
        names = {"harness": harness}
        exec(example("asyncio").replace("timeout(60)", "timeout(1)"), names)
        with pytest.raises(TimeoutError):
            asyncio.run(names["ask"](client, "Refactor"))
        until(lambda: len(agent.params("session/cancel")) == 1)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(names["show"](client, "Explain"), 1))
        until(lambda: len(agent.params("session/cancel")) == 2)
        assert asyncio.run(names["ask"](client, "hi")) == "hi"
    assert capsys.readouterr().out == "It builds."


def test_ctrl_c_in_a_wait_for_an_event_cancels_the_turn(client, monkeypatch):
    def interrupted(job):
        raise KeyboardInterrupt

    with client.prompt("hang").stream() as turn:
        next(turn)
        monkeypatch.setattr(client._loop, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            next(turn)
        assert isinstance(next(turn).cause, TurnCancelled)
