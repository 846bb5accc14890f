"""A state machine over the public API: rules that interleave, and the invariants of a turn.

Each rule is a method of `Machine`. Between rules the scheduler runs for zero or a few steps, for
a while, or until all is quiet, and Hypothesis also seeds the order in which trio runs its tasks.
"""

import collections
import math
import re

import trio
import trio.testing
from hypothesis import strategies as st

import harness
from harness import Operation
from harness import testing as t

from ..helpers import Tapped, all_tasks

GRACE = 5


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
    start = st.tuples(
        st.just("start"),
        few("a", "a", "b", None),
        few(None, None, "ann"),
        few(*scripts("")),
        few("stream", "stream", "call", "leave early", "never iterate"),
        few(60, 7, 1, 0.25),
        few(None, None, 0, 1),
        few(None, None, "large"),
    )
    others = {
        "cancel": [newest],
        "cancel_scope": [newest],
        "approve_then_cancel": [newest],
        "approve": [],
        "close": [st.sampled_from("ab")],
        "kill": [],
        "delay": [st.sampled_from(["initialize", "session/new"]), st.integers(0, 2)],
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
        "decide_in": draw(st.sampled_from([math.inf, 0, 0.25])),
        "ending": draw(st.sampled_from(["drain", "drain", "return", "raise", "cancel"])),
    }


class Record(harness.TurnObserver):
    """One turn, as its caller and its observer saw it."""

    def __init__(self, tag, key, timeout, timeline):
        self.tag, self.key, self.timeline = tag, key, timeline
        self.deadline = trio.current_time() + timeout
        self.scope = trio.CancelScope()
        self.turn = self.conversation = self.ended_at = self.released_at = None
        self.iterated_to_the_end = False
        self.taken, self.observed = [], []

    def prompted(self, conversation_id, configuration):
        self.conversation = conversation_id
        self.timeline.append(("prompted", self.key, conversation_id))

    def event(self, event):
        self.observed.append(event)
        if event.terminal:
            self.ended_at = trio.current_time()
        if isinstance(event, harness.Completed):
            self.timeline.append(("completed", self.key, self.conversation))
        elif event.terminal and isinstance(event.cause, harness.SessionLost):
            self.timeline.append(("lost", self.key, None))

    def released(self, cancel_latency):
        self.released_at = trio.current_time()


class Stop(Exception):
    pass


class Machine:
    def __init__(self, plan):
        self.plan = plan
        self.agent = t.ScriptedAgent(operations=plan["operations"])
        self.runtime = Tapped(self.agent)
        self.runtime.mcp_is_per_session = plan["per_session"]
        self.records = {}
        self.submitted = []
        self.timeline = []
        self.approval = trio.Event()

    async def run(self):
        plan, before = self.plan, all_tasks()
        pool = harness.Pool(max_processes=plan["processes"], sessions_per_process=plan["seats"])
        settings = harness.Settings(pool=pool, permissions=self.decide, observer=self.observe)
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
        self.check_context()
        self.check_wires()

    async def play(self):
        for (rule, *arguments), (unit, length) in self.plan["rules"]:
            getattr(self, rule)(*arguments)
            if unit == "seconds":
                await trio.sleep(length)
                await trio.testing.wait_all_tasks_blocked()
            for _ in range(length if unit == "steps" else 0):
                await trio.lowlevel.checkpoint()
        if self.plan["ending"] == "drain":
            await trio.sleep(200)
            assert not self.open_requests(), "answered once: never"
            assert self.client.statistics().running_turns == 0
            assert self.client.statistics().waiting_turns == 0

    # Rules.

    def start(self, name, principal, script, style, timeout, wait, model):
        tag = f"<{len(self.records)}>"
        self.records[tag] = record = Record(tag, (principal, name), timeout, self.timeline)
        record.script = script
        self.agent.on(tag, *scripts(tag)[script])
        prompt = self.client.prompt(tag).principal(principal).options(timeout=timeout, model=model)
        prompt = prompt.session(name) if name else prompt
        prompt = prompt if wait is None else prompt.wait_if_busy(wait)
        self.callers.start_soon(self.caller, record, prompt, style)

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
            self.timeline.append(("closed", (None, name), None))
            await self.client.sessions.close(name)

        self.callers.start_soon(close)

    def kill(self):
        self.agent.kill()

    def delay(self, method, seconds):
        self.agent.before(method, t.Sleep(seconds))

    def recent(self, back):
        return self.records.get(f"<{len(self.records) - 1 - back}>")

    # The application.

    async def caller(self, record, prompt, style):
        with record.scope:
            try:
                if style == "call":
                    await prompt.call()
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
        assert record.ended_at <= record.deadline, "past its deadline"
        assert record.released_at <= record.ended_at + GRACE, "busy past the grace"
        if isinstance(getattr(outcome, "cause", None), harness.SessionBusy):
            earlier = self.submitted[: self.submitted.index(record)]
            assert any(
                other.key == record.key and other.released_at >= record.ended_at
                for other in earlier
            ), "busy past the grace"

    def check_context(self):
        finished_in = {}
        for what, key, value in self.timeline:
            if what == "closed":
                finished_in.pop(key, None)
            elif what == "prompted" and key in finished_in:
                assert value == finished_in[key], "context lost silently"
            elif what == "completed" and key[1]:
                finished_in[key] = value
            elif what == "lost":
                assert finished_in.pop(key, None), "lost twice, or with nothing to lose"

    def check_wires(self):
        prompts = collections.Counter()
        for wire in self.runtime.wires:
            open_prompts, asked, cancelled = {}, {}, set()
            for way, message in wire:
                method, params = message.get("method"), message.get("params", {})
                if way == "received" and method and "id" in message:
                    asked[message["id"]] = params["sessionId"]
                elif way == "received" and not method:
                    open_prompts.pop(message["id"], None)
                elif method == "session/prompt":
                    assert params["sessionId"] not in open_prompts.values(), "two open prompts"
                    open_prompts[message["id"]] = params["sessionId"]
                    cancelled.discard(params["sessionId"])
                    prompts[params["prompt"][0]["text"]] += 1
                elif method == "session/cancel":
                    cancelled.add(params["sessionId"])
                elif way == "sent" and not method:
                    assert message["id"] in asked, "answered once: twice"
                    session = asked.pop(message["id"])
                    assert session not in cancelled or "selected" not in repr(message), (
                        "approved after the cancel"
                    )
        assert set(prompts.values()) <= {1}, "a prompt was sent twice"
        assert prompts.keys() <= {r.tag for r in self.records.values() if r.conversation}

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
