"""Hypothesis strategies for agents that misbehave.

A script may stall or stream for ever, so run these on trio's mock clock, with autojump.
"""

import math

from hypothesis import strategies as st

from .. import Operation
from . import _steps as s
from ._agent import ScriptedAgent

__all__ = ["agents", "faults", "scripts", "well_behaved"]

_texts = st.text(max_size=20)
_seconds = st.sampled_from([0.001, 1, 10, 1000])
_kinds = st.sampled_from(["read", "edit", "execute", "other"])
_json = st.recursive(
    st.none() | st.booleans() | st.integers() | _texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_texts, inner, max_size=3),
    max_leaves=5,
)
_UPDATE_FIELDS = {
    "agent_message_chunk": ("content", "messageId"),
    "agent_thought_chunk": ("content",),
    "tool_call": ("toolCallId", "title", "kind", "status", "locations", "rawInput"),
    "tool_call_update": ("toolCallId", "status", "content", "rawOutput"),
    "plan": ("entries",),
    "current_mode_update": ("currentModeId",),
    "config_option_update": ("configOptions",),
    "usage_update": ("used", "size", "cost"),
    "an_update_from_the_future": ("content",),
}
_NOISE = [b"Welcome!\n", b"\x1b[31mlog\xff\n", b"\n", b"[]\n", b'{"id": 99999}\n', b'{"jsonrpc": ']


def well_behaved() -> st.SearchStrategy[s.Step]:
    """A step that any agent may take: text, a thought, a tool call, a plan or a request to act."""
    statuses = st.sampled_from(["pending", "in_progress", "completed"])
    entry = st.fixed_dictionaries(
        {"content": _texts, "status": statuses, "priority": st.just("low")}
    )
    plan = {"sessionUpdate": st.just("plan"), "entries": st.lists(entry, max_size=3)}
    return st.one_of(
        st.builds(s.Say, _texts),
        st.builds(s.Think, _texts),
        st.builds(s.Tool, _texts, _kinds, _json, _texts, st.sampled_from(["completed", "failed"])),
        st.builds(s.Ask, _texts, _kinds),
        st.builds(s.Update, st.fixed_dictionaries(plan)),
    )


def faults() -> st.SearchStrategy[s.Step]:
    """A step that is slow, wrong, rude or fatal."""
    updates = [
        st.fixed_dictionaries(
            {"sessionUpdate": st.just(kind)}, optional=dict.fromkeys(fields, _json)
        )
        for kind, fields in _UPDATE_FIELDS.items()
    ]
    reasons = st.sampled_from(["end_turn", "max_tokens", "refusal", "cancelled", "unheard_of"])
    options = st.sampled_from([(), ("allow_always",), ("reject_once",)])
    return st.one_of(
        st.builds(s.Sleep, _seconds | st.just(math.inf)),
        st.builds(s.Say, _texts, st.sampled_from([100, 1000])),
        st.builds(s.Say, _texts, st.just(math.inf), st.sampled_from([1, 10])),
        st.builds(s.Say, st.sampled_from(["\ud83d", "\ude00", "\x1b]0;title\x07", "\0"])),
        st.builds(s.Stop, reasons),
        st.builds(s.Fail, _texts, st.sampled_from([-32603, -32000, 401, 429, 500]), _json),
        st.builds(s.Answer, _json),
        st.builds(s.Exit, st.sampled_from([0, 1, 137])),
        st.builds(s.IgnoreCancels, st.sampled_from([1, math.inf])),
        st.builds(s.OnCancel, st.lists(well_behaved() | st.builds(s.Sleep, _seconds), max_size=3)),
        st.builds(s.StopReading),
        st.builds(s.Write, st.sampled_from(_NOISE)),
        st.builds(s.Update, st.one_of(updates)),
        st.builds(s.Ask, _texts, options=options),
        st.builds(s.Call, st.sampled_from(["x/unknown", "session/request_permission"])),
    )


def scripts(max_size: int = 8) -> st.SearchStrategy[list[s.Step]]:
    """The steps of one turn, for `ScriptedAgent` or its `on`. They shrink towards good ones."""
    return st.lists(well_behaved() | faults(), min_size=1, max_size=max_size)


@st.composite
def agents(draw: st.DrawFn) -> ScriptedAgent:
    """An agent that has one of `scripts` for every prompt.

    It may also lack operations, and stall, fail or exit while it starts or opens a session.
    """
    lacking = draw(st.sets(st.sampled_from(Operation)))
    agent = ScriptedAgent(*draw(scripts()), operations=[o for o in Operation if o not in lacking])
    if draw(st.sampled_from([False, False, False, True])):
        methods = ["initialize", "session/new", "session/set_config_option", *Operation]
        agent.before(draw(st.sampled_from(methods)), draw(faults()))
    return agent
