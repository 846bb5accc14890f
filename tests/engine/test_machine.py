import inspect
import sys
import textwrap

import pytest
import trio
import trio.testing
from hypothesis import HealthCheck, Phase, given, note, settings

from harness._acp.rpc import Request
from harness._engine.connection import AgentConnection
from harness._engine.conversation import Conversation
from harness._engine.core import Engine
from harness._engine.line import Line
from harness._engine.session import SessionActor
from harness._engine.turn import TurnState
from harness._engine.updates import Updates

from .machine import Machine, plans

EXAMPLES = max(settings().max_examples, 2000)


@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(plan=plans())
async def test_the_rules_of_a_turn_hold(autojump_clock, plan):
    note(plan)
    await Machine(plan).run()


# An invariant, and the edits that remove its guard: a function, a part of it, and its replacement.
MUTATIONS = [
    (
        "one terminal event, last",
        [
            (
                AgentConnection._on_answer,
                "turn.release()",
                "turn.observer.event(turn.outcome) or turn.release()",
            )
        ],
    ),
    ("one terminal event, last", [(AgentConnection._on_turn_end, "self.updates.turn = None", "")]),
    ("another's output", [(Updates._enter_message, "self._ids.is_old(id)", "False")]),
    ("another's output", [(Updates._tool_call, "self._ids.is_old(id)", "False")]),
    ("answered once: twice", [(Request._respond, "del self._peer.open_requests[self]", "")]),
    ("answered once: never", [(AgentConnection.on_request, "return request.cancel()", "return")]),
    (
        "approved after the cancel",
        [
            (AgentConnection._on_turn_end, "request.cancel()", "pass"),
            (TurnState.settle, "scope.cancel()", "pass"),
        ],
    ),
    (
        "two open prompts",
        [
            (
                SessionActor._see_through,
                "self.conversation.poison()",
                "connection.process.peer.forget(connection._prompt_id); "
                "connection.prompted = None; turn.release()",
            )
        ],
    ),
    (
        "busy past the grace",
        [(AgentConnection._on_turn_end, "self._services.settings.cancel_grace", "30")],
    ),
    ("past its deadline", [(Line._check_time, "turn.expire()", "pass")]),
    ("context lost silently", [(Conversation._reattach, "if self.has_context:", "if False:")]),
    ("left at exit", [(Engine.stop, "self.pool.close()", "")]),
]


class Found(BaseException):
    """Stops Hypothesis at once, where an assertion would have it look for more."""


@pytest.mark.parametrize(("invariant", "edits"), MUTATIONS, ids=[name for name, _ in MUTATIONS])
def test_the_machine_fails_without_a_guard(monkeypatch, invariant, edits):
    for function, guard, without in edits:
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(guard) == 1
        module, edited = sys.modules[function.__module__], {}
        exec(source.replace(guard, without), vars(module), edited)
        owner = getattr(module, function.__qualname__.partition(".")[0])
        monkeypatch.setattr(owner, function.__name__, edited[function.__name__])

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
