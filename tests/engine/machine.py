"""A state machine over the public API: rules that interleave, and the invariants of a turn.

Each rule is a method of `Machine`. Between rules the scheduler runs for zero or a few steps, for
a while, or until all is quiet, and Hypothesis also seeds the order in which trio runs its tasks.
"""

import collections
import contextlib
import itertools
import math
import os
import re
import tempfile
import typing
from pathlib import Path
from unittest import mock

import trio
import trio.testing
from hypothesis import strategies as st

import harness
from harness import Operation
from harness import testing as t

from ..helpers import Tapped, all_tasks

GRACE = 5
VIEWS = {
    "plain": {},
    "strict": {"permissions": "read-only"},
    "other key": {"env": {"KEY": "other"}},
    "elsewhere": {"workspace": Path(__file__).parent},
}
IN_MEMORY = "/dev/shm" if os.path.isdir("/dev/shm") else None


def scripts(tag):
    """What the agent may do with a prompt. All of its output names the turn."""
    say = t.Say(tag)
    ask = t.Ask(tag, allowed=[say], refused=[say])
    question = t.Call(
        "session/request_permission",
        {
            "toolCall": {"toolCallId": f"{tag}?"},
            "options": [{"optionId": "1", "kind": "allow_once"}],
        },
        wait=False,
    )
    stream = t.Say(tag, repeat=40, pause=0.5)
    late = t.Say(tag, message_id=tag)
    call = {"toolCallId": tag, "title": tag}
    return {
        "answers": [say, t.Think(tag), t.Tool(tag, output=tag), say],
        "streams": [t.Say(tag, repeat=4, pause=0.5)],
        "hangs": [say, t.Sleep()],
        "asks": [say, ask, ask],
        "asks and leaves": [question, question, t.Sleep(0.25)],
        "asks late": [t.OnCancel([ask]), say, t.Sleep(2), t.Stop(), question],
        "withdraws": [question, t.Sleep(0.25), t.Write(WITHDRAWALS), t.Sleep(0.25)],
        "asks the unknown": [t.Call("no/such/method", wait=False), say],
        "stops slowly": [t.OnCancel([say, t.Sleep(2), say]), stream],
        "misses a cancel": [t.IgnoreCancels(1), stream],
        "ignores cancels": [t.IgnoreCancels(), stream],
        "goes deaf": [t.StopReading(), stream],
        "talks past its answer": [say, t.Stop(), say],
        "adds to an old message": [
            late,
            t.Sleep(0.5),
            t.Stop(),
            t.Sleep(0.25),
            late,
            t.Sleep(1),
            late,
        ],
        "updates an old call": [
            t.Update({"sessionUpdate": "tool_call", **call}),
            t.Sleep(0.5),
            t.Stop(),
            t.Sleep(0.25),
            t.Update({"sessionUpdate": "tool_call_update", "status": "failed", **call}),
        ],
        "answers before its text": [
            t.Update({"sessionUpdate": "_more", "more": True}),
            t.Stop(),
            t.Sleep(0.25),
            say,
            t.Update({"sessionUpdate": "_more", "more": False}),
        ],
        "changes its mode": [
            say,
            t.Update({"sessionUpdate": "current_mode_update", "currentModeId": "plan"}),
        ],
        "sends nonsense": [t.Update(None), t.Update({"sessionUpdate": "?"}), t.Answer(None)],
        "cancels itself": [say, t.Stop("cancelled")],
        "errs": [say, t.Fail()],
        "dies": [say, t.Sleep(0.25), t.Exit()],
    }


WITHDRAWALS = b"".join(
    b'{"jsonrpc":"2.0","method":"$/cancel_request","params":{"requestId":%d}}\n' % id
    for id in range(4)
)


@st.composite
def plans(draw):
    def few(*choices):
        # Each run uses a few of the choices often, which meets rarer interleavings than all would.
        return st.sampled_from(draw(st.lists(st.sampled_from(choices), min_size=1, max_size=3)))

    newest = st.integers(0, 2)  # Which turn, counted back from the newest.
    patience = st.sampled_from([math.inf, 0.25])
    start = st.tuples(
        st.just("start"),
        few("a", "a", "b", None),
        few(None, None, "ann"),
        few(*scripts("")),
        few("stream", "stream", "call", "typed", "leave early", "never iterate"),
        few(60, 7, 1, 0.25),
        few(None, None, 0, 1),
        few(None, None, "large"),
        few("plain", "plain", *VIEWS),
        few(None, None, 0.4, 3),
    )
    others = {
        "cancel": [newest],
        "cancel_scope": [newest],
        "approve_then_cancel": [newest],
        "approve": [],
        "close": [st.sampled_from("ab")],
        "kill": [],
        "delay": [few("initialize", "session/new", *Operation), st.integers(0, 2)],
        "refuse": [st.sampled_from([None, -32603, -32002])],
        "adopt": [st.sampled_from(["load", "resume"]), st.sampled_from("ab"), newest, patience],
        "fork": [st.permutations("ab"), patience],
    }
    other = few(*others).flatmap(lambda name: st.tuples(st.just(name), *others[name]))
    pause = st.one_of(
        st.tuples(st.just("steps"), st.integers(0, 12)),
        st.tuples(st.just("seconds"), few(0, 0.25, 0.5, 1, GRACE)),
    )
    return {
        "rules": draw(st.lists(st.tuples(start | other, pause), min_size=6, max_size=25)),
        "operations": draw(st.sampled_from([list(Operation), [Operation.LOAD], []])),
        "processes": draw(st.integers(1, 2)),
        "seats": draw(st.sampled_from([32, 2, 1])),
        "per_session": draw(st.booleans()),
        "session_ttl": draw(st.sampled_from([3600, 1])),
        "state_dir": draw(st.sampled_from([False, False, False, True])),
        "adapted": draw(st.booleans()),
        "decide_in": draw(st.sampled_from([math.inf, 0, 0.25])),
        "ending": draw(st.sampled_from(["drain", "drain", "return", "raise", "cancel"])),
    }


class Record(harness.TurnObserver):
    """One turn, as its caller and its observer saw it."""

    def __init__(self, machine, tag, key, timeout, **more):
        vars(self).update(more)
        self.tag, self.key, self.timeline, self.agent = tag, key, machine.timeline, machine.agent
        self.deadline = trio.current_time() + timeout
        self.scope = trio.CancelScope()
        self.turn = self.conversation = self.ended_at = self.released_at = None
        self.iterated_to_the_end = False
        self.prompts = 0
        self.taken, self.observed, self.times = [], [], []

    def prompted(self, conversation_id, configuration):
        self.conversation = conversation_id
        self.prompts += 1
        self.times.append(trio.current_time())
        self.timeline.append(("prompted", self.key, conversation_id, self))
        if self.prompts == 3:  # The agent has yet to read it.
            self.script = "gives a value"
            self.agent.on(self.tag, t.Say(f'{{"{self.tag}": 1}}'))

    def event(self, event):
        self.observed.append(event)
        self.times.append(trio.current_time())
        if event.terminal:
            self.ended_at = trio.current_time()
        if isinstance(event, harness.Completed):
            self.timeline.append(("completed", self.key, self.conversation, self))
        elif event.terminal and isinstance(event.cause, harness.SessionLost):
            self.timeline.append(("lost", self.key, None, self))

    def released(self, cancel_latency):
        self.released_at = trio.current_time()


class Stop(Exception):
    pass


class WaitsForMore(harness.Adapter):
    more = False

    def update(self, update):
        self.more = update.get("more", self.more)
        self.emit(update)

    def has_finished(self):
        return not self.more


class Guarded(Tapped):
    adapted = False

    def modes(self, settings):
        return ["work"]

    def adapter(self, settings, emit):
        return WaitsForMore(emit) if self.adapted else None


async def without_a_thread(function, *arguments, limiter=None):
    """The mock clock would jump while a thread works."""
    async with limiter or trio.Lock():
        result = function(*arguments)
        await trio.lowlevel.cancel_shielded_checkpoint()
    return result


class Machine:
    def __init__(self, plan):
        self.plan = plan
        self.agent = t.ScriptedAgent(operations=plan["operations"])
        self.runtime = Guarded(self.agent)
        self.runtime.mcp_is_per_session = plan["per_session"]
        self.runtime.adapted = plan["adapted"]
        self.records = {}
        self.submitted = []
        self.timeline = []
        self.said_gone = False
        self.approval = trio.Event()

    async def run(self):
        if not self.plan["state_dir"]:
            return await self.run_client(None)
        with (
            tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder,
            mock.patch("trio.to_thread.run_sync", without_a_thread),
        ):
            finished_in = await self.run_client(folder)
            async with harness.open_client(self.runtime, state_dir=folder) as client:
                for (workspace, principal, name), id in finished_in.items():
                    sessions = client.using(workspace=workspace).sessions
                    stored = await sessions.names(principal=principal)
                    assert stored.get(name) == id, "lost in a restart"

    async def run_client(self, state_dir):
        plan, before = self.plan, all_tasks()
        pool = harness.Pool(
            max_processes=plan["processes"],
            sessions_per_process=plan["seats"],
            session_ttl=plan["session_ttl"],
        )
        settings = harness.Settings(
            pool=pool, permissions=self.decide, observer=self.observe, state_dir=state_dir
        )
        async with trio.open_nursery() as self.callers:
            try:
                with trio.CancelScope() as outer:
                    async with harness.open_client(self.runtime, settings) as self.client:
                        await self.play()
                        left_at = trio.current_time()
                        if plan["ending"] == "raise":
                            raise Stop
                        if plan["ending"] == "cancel":
                            outer.cancel()
                            await trio.sleep_forever()
            except Stop:
                pass
            assert trio.current_time() - left_at <= 1, "left at exit: it had to be waited out"
            assert self.agent.running == 0, "left at exit: an agent"
        assert all_tasks() == before, "left at exit: a task"
        for record in self.submitted:
            self.check_turn(record)
        self.check_wires()
        return self.check_context()

    async def play(self):
        for (rule, *arguments), (unit, length) in self.plan["rules"]:
            getattr(self, rule)(*arguments)
            if unit == "seconds":
                await trio.sleep(length)
                await trio.testing.wait_all_tasks_blocked()
            for _ in range(length if unit == "steps" else 0):
                await trio.lowlevel.checkpoint()
            assert self.agent.running <= 2 * self.plan["processes"], "too many processes"
        if self.plan["ending"] == "drain":
            await trio.sleep(400)
            assert not self.open_requests(), "answered once: never"
            assert self.client.statistics().running_turns == 0
            assert self.client.statistics().waiting_turns == 0

    # Rules.

    def start(self, name, principal, script, style, timeout, wait, model, view, idle):
        if script == "answers before its text" and not self.plan["adapted"]:
            script = "talks past its answer"
        tag, client = f"<{len(self.records)}>", self.client.using(**VIEWS[view])
        key = (client.settings.workspace, principal, name)
        self.records[tag] = record = Record(
            self, tag, key, timeout, script=script, style=style, settings=client.settings, idle=idle
        )
        self.agent.on(tag, *scripts(tag)[script])
        prompt = client.prompt(tag).principal(principal)
        prompt = prompt.options(timeout=timeout, model=model, idle_timeout=idle)
        prompt = prompt.session(name) if name else prompt
        prompt = prompt if wait is None else prompt.wait_if_busy(wait)
        self.callers.start_soon(self.caller, record, prompt)

    def cancel(self, back):
        if (record := self.recent(back)) and record.turn:
            record.turn.cancel()
            assert record.turn.outcome

    def cancel_scope(self, back):
        if record := self.recent(back):
            record.scope.cancel()

    def approve(self):
        self.approval.set()
        self.approval = trio.Event()

    def approve_then_cancel(self, back):
        self.approve()
        self.cancel(back)

    def close(self, name):
        async def close():
            self.timeline.append(("closed", self.key(name), None, None))
            await self.client.sessions.close(name)

        self.callers.start_soon(close)

    def kill(self):
        self.agent.kill()

    def delay(self, method, seconds):
        self.agent.before(method, t.Sleep(seconds))

    def refuse(self, code):
        self.said_gone |= code == -32002
        for method in ("session/resume", "session/load"):
            self.agent.before(method, *([t.Fail(code=code)] if code else []))

    def adopt(self, operation, name, back, patience):
        if (record := self.recent(back)) and record.conversation:
            method = getattr(self.client.sessions, operation)
            self.callers.start_soon(self.order, patience, name, method, name, record.conversation)

    def fork(self, names, patience):
        self.callers.start_soon(self.order, patience, names[1], self.client.sessions.fork, *names)

    def key(self, name):
        return self.client.settings.workspace, None, name

    def recent(self, back):
        return self.records.get(f"<{len(self.records) - 1 - back}>")

    # The application.

    async def order(self, patience, name, method, *arguments):
        self.timeline.append(("ordered", self.key(name), None, None))
        with trio.move_on_after(patience), contextlib.suppress(trio.ClosedResourceError):
            try:
                await method(*arguments)
                ids = list((await self.client.sessions.names()).values())
                assert len(set(ids)) == len(ids), "two names for one conversation"
            except harness.SessionLost:  # A fork may be the one to hear of it.
                if method == self.client.sessions.fork:
                    self.timeline.append(("lost by a fork", self.key(arguments[0]), None, None))
            except harness.HarnessError:
                pass

    async def caller(self, record, prompt):
        style = record.style
        with record.scope:
            try:
                if style == "call":
                    return await prompt.call()
                if style == "typed":
                    shape = typing.TypedDict("Value", {record.tag: int})
                    value = (await prompt.call(output=shape)).output
                    assert value == {record.tag: 1}, "another's output"
                    return
                async with prompt.stream() as record.turn:
                    if style == "never iterate":
                        await trio.sleep(70)
                    async for event in record.turn:
                        record.taken.append(event)
                        if style == "leave early":
                            return
                    record.iterated_to_the_end = True
            except (harness.HarnessError, trio.ClosedResourceError):
                pass

    def observe(self, info):
        record = self.records[info.prompt]
        self.submitted.append(record)
        return record

    async def decide(self, request):
        if self.plan["decide_in"]:
            with trio.move_on_after(self.plan["decide_in"]):
                await self.approval.wait()
        return True

    # Invariants.

    def check_turn(self, record):
        seen = [record.observed, *([record.taken] if record.iterated_to_the_end else [])]
        for events in seen:
            flags = [event.terminal for event in events]
            assert flags == [False] * (len(flags) - 1) + [True], "one terminal event, last"
            assert set(re.findall(r"<\d+>", repr(events))) <= {record.tag}, "another's output"
        outcome = record.observed[-1]
        assert record.turn is None or record.turn.outcome is outcome, "one terminal event, last"
        if getattr(outcome, "reason", None) == "cancelled":
            assert record.script == "cancels itself", "another's cancel"
        if isinstance(outcome, harness.Completed) and record.script == "answers before its text":
            assert harness.Text(record.tag) in record.observed, "cut short"
        if record.idle and record.script in ("hangs", "streams") and record.prompts == 1:
            gaps = [later - earlier for earlier, later in itertools.pairwise(record.times)]
            assert max(gaps) < record.idle + 1e-6, "silent past its idle timeout"
        assert record.ended_at <= record.deadline, "past its deadline"
        assert record.released_at <= record.ended_at + GRACE, "busy past the grace"
        if isinstance(getattr(outcome, "cause", None), harness.SessionBusy):
            earlier = self.submitted[: self.submitted.index(record)]
            ordered = any(what == "ordered" for what, *_ in self.timeline)
            assert ordered or any(
                other.key == record.key and other.released_at >= record.ended_at
                for other in earlier
            ), "busy past the grace"

    def check_context(self):
        """Returns the conversation that each name must still have."""
        finished_in, prompted_last, unsure = {}, {}, set()
        for index, (what, key, id, record) in enumerate(self.timeline):
            if what == "closed":
                finished_in.pop(key, None)
                prompted_last.pop(key, None)
            elif what == "ordered":
                unsure.add(key)
            elif what == "prompted" and key[2]:
                # A fork's caller hears of a loss a moment after the name has started afresh.
                if ("lost by a fork", key, None, None) not in self.timeline[index:]:
                    assert id == finished_in.get(key, id), "context lost silently"
                others = [each for other, each in finished_in.items() if other != key]
                assert id not in others, "two names for one conversation"
                if prompted_last.get(key) is not record:
                    earlier = [each for kind, *_, each in self.timeline[:index] if kind == what]
                    assert record not in earlier, "a turn between another's prompts"
                prompted_last[key] = record
                unsure |= {key} if record.style == "typed" else set()
            elif what == "completed" and key[2]:
                finished_in[key] = id
            elif what == "lost by a fork":
                finished_in.pop(key, None)
            elif what == "lost":
                assert self.said_gone or not self.plan["operations"], "lost by a passing error"
                had = finished_in.pop(key, None) or key in unsure or record.prompts
                assert had, "lost twice, or with nothing to lose"
        return finished_in

    def check_wires(self):
        prompts = collections.Counter()
        for wire in self.runtime.wires:
            open_prompts, asked, cancelled, unsafe, turn_of = {}, {}, set(), set(), {}
            for way, message in wire:
                method, params = message.get("method"), message.get("params", {})
                session = params.get("sessionId")
                if way == "received" and method and "id" in message:
                    asked[message["id"]] = session
                elif way == "received" and not method:
                    open_prompts.pop(message["id"], None)
                elif method == "session/update" and "current_mode_update" in repr(params):
                    unsafe.add(session)
                elif method in ("session/set_config_option", "session/load", "session/resume"):
                    unsafe.discard(session)  # Each is answered with the mode "work".
                elif method == "session/prompt":
                    assert session not in open_prompts.values(), "two open prompts"
                    assert session not in unsafe, "a prompt in an unsafe mode"
                    open_prompts[message["id"]] = session
                    cancelled.discard(session)
                    record = turn_of[session] = self.records[re.search(r"<\d+>", repr(params))[0]]
                    assert wire.settings == record.settings, "another view's settings"
                    prompts[record] += 1
                elif method == "session/cancel":
                    cancelled.add(session)
                elif way == "sent" and not method:
                    assert message["id"] in asked, "answered once: twice"
                    session = asked.pop(message["id"])
                    assert session not in cancelled or "selected" not in repr(message), (
                        "approved after the cancel"
                    )
                    if "allow_once" in repr(message):
                        assert callable(turn_of[session].settings.permissions), "another's policy"
        for record in self.records.values():
            most = 3 if record.style == "typed" else 1
            assert prompts[record] == record.prompts <= most, "a prompt was sent twice"

    def open_requests(self):
        """The requests that live processes still wait on."""
        found = []
        for wire in self.runtime.wires:
            asked = {
                m["id"] for way, m in wire if way == "received" and m.keys() > {"id", "method"}
            }
            answered = {m["id"] for way, m in wire if way == "sent" and "method" not in m}
            found += asked - answered if ("ended", {}) not in wire else ()
        return found
