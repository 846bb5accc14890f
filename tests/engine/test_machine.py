import pytest
import trio
import trio.lowlevel
import trio.testing
from hypothesis import HealthCheck, Phase, given, note, settings

import harness
from harness._acp.rpc import Request
from harness._acp.seen_ids import SeenIds
from harness._engine.connection import Connection
from harness._engine.conversation import Conversation
from harness._engine.names import Names
from harness._engine.options import Negotiator
from harness._engine.pool import ProcessPool
from harness._engine.process import AgentProcess
from harness._engine.session import Session
from harness._engine.view import View
from harness._engine.watch import Watch
from harness._host.serving import Serving

from .machine import Machine, plans

EXAMPLES = max(settings().max_examples, 2000)


@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(plan=plans())
async def test_the_rules_of_a_turn_hold(autojump_clock, plan):
    note(plan)
    await Machine(plan).run()


# Stand-ins for a guard. Each gets the real method first.


def nothing(real, *arguments, **keywords):
    pass


def answer_again(real, request, body):
    request._peer.open_requests[request] = request._id
    real(request, body)


def keep_the_process(real, session):
    session._connection.process.peer.forget(session._connection._prompt_id)
    session.on_finished(harness.Completed("end_turn"))


async def no_clock_in_the_queue(real, session, request):
    while request in session.queue:  # noqa: ASYNC110
        await trio.sleep(0.3)
    await real(session, request)


def repair_last(real, session, outcome):
    turn = session._turn
    real(session, outcome)
    if turn in session.queue:
        session.queue.move_to_end(turn)


async def no_grace(real, *arguments):
    pass


async def always_gone(real, *arguments):
    return True


def adopt_anything(real, conversation, id):
    conversation._is_open = lambda id: False
    return real(conversation, id)


# An invariant, and the methods that guard it, with their stand-ins.
MUTATIONS = [
    ("one terminal event, last", [(Session, "output", lambda _, s: s._turn and s._turn.output)]),
    ("another's output", [(SeenIds, "is_old", nothing)]),
    ("another's output", [(AgentProcess, "after_read", lambda _, process, step: step())]),
    ("answered once: twice", [(Request, "_respond", answer_again)]),
    (
        "answered once: never",
        [(Session, "on_request", lambda real, s, request: s.output and real(s, request))],
    ),
    ("approved after the cancel", [(Serving, "stop", nothing)]),
    ("two open prompts", [(Session, "_abandon_process", keep_the_process)]),
    (
        "busy past the grace",
        [(Session, "_wait_out_the_grace", no_grace)],
    ),
    ("past its deadline", [(Session, "_keep_time", no_clock_in_the_queue)]),
    ("silent past its idle timeout", [(Watch, "heard", nothing)]),
    ("context lost silently", [(Conversation, "note_finished_turn", nothing)]),
    ("lost by a passing error", [(harness.Runtime, "is_gone", always_gone)]),
    ("lost in a restart", [(Names, "release", lambda _, names, key, *rest: names.forget(key))]),
    (
        "two names for one conversation",
        [
            (Conversation, "adopting", adopt_anything),
            (Names, "save", lambda real, *given, exclusive: real(*given, exclusive=False)),
        ],
    ),
    ("a prompt in an unsafe mode", [(Negotiator, "mode_changed", nothing)]),
    ("a turn between another's prompts", [(Session, "on_finished", repair_last)]),
    ("another view's settings", [(View, "__eq__", lambda *_: True)]),
    ("cut short", [(Connection, "_finish_if_all_is_said", lambda _, c: c._finish(c._answer))]),
    ("left at exit", [(ProcessPool, "close", nothing)]),
]


def replace(monkeypatch, owner, name, stand_in):
    real = getattr(owner, name)

    def method(*arguments, **keywords):
        return stand_in(real, *arguments, **keywords)

    monkeypatch.setattr(owner, name, property(method) if isinstance(real, property) else method)


class Found(BaseException):
    """Stops Hypothesis at once, where an assertion would have it look for more."""


@pytest.mark.parametrize(("invariant", "edits"), MUTATIONS, ids=[name for name, _ in MUTATIONS])
def test_the_machine_fails_without_a_guard(monkeypatch, invariant, edits):
    for edit in edits:
        replace(monkeypatch, *edit)

    def breaks_the_invariant(plan):
        try:
            trio.run(Machine(plan).run, clock=trio.testing.MockClock(autojump_threshold=0))
        except Exception as error:
            return invariant in repr(error)
        return False

    @settings(max_examples=50_000, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(plans())
    def search(plan):
        if breaks_the_invariant(plan):
            raise Found

    with pytest.raises(Found):
        search()
