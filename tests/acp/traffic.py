"""Plays any bytes to a client as an agent's side of one turn. The fuzzer uses this too."""

import itertools
import json
import logging
from contextlib import asynccontextmanager

import attrs
import trio

import harness

from ..helpers import events_of


def _update(kind, /, **fields):
    params = {"sessionId": "s", "update": {"sessionUpdate": kind, **fields}}
    return {"method": "session/update", "params": params}


_text = {"type": "text", "text": "é😀"}
_choices = [{"group": "g", "options": [{"value": "m", "name": "M"}]}]
_options = [{"id": "model", "category": "model", "currentValue": "m", "options": _choices}]
_content = [{"type": "content", "content": _text}, {"type": "diff", "path": "/a", "newText": "b"}]
_call = {"toolCallId": "1", "title": "t", "name": "n", "kind": "edit", "status": "pending"}
_call |= {"rawInput": {"command": "ls", "path": "a"}, "locations": [{"path": "/a", "line": 1}]}
_resource = {"type": "resource", "resource": {"uri": "u", "blob": "aGk="}}
_ask = {"sessionId": "s", "toolCall": _call, "options": [{"optionId": "1", "kind": "reject_once"}]}
_capabilities = {"loadSession": True, "sessionCapabilities": {"close": {}}}
_modes = {"currentModeId": "a", "availableModes": [{"id": "a", "name": "A"}]}

# What the agent says to `initialize`, to `session/new` and to the prompt.
MESSAGES = [
    [
        {
            "id": 1,
            "result": {
                "protocolVersion": 1,
                "agentCapabilities": _capabilities,
                "agentInfo": {"name": "n", "version": "1"},
            },
        }
    ],
    [
        _update("session_info_update", title="t"),
        {"id": 2, "result": {"sessionId": "s", "configOptions": _options, "modes": _modes}},
    ],
    [
        _update("agent_message_chunk", content=_text, messageId="m"),
        _update("agent_thought_chunk", content=_text),
        _update("tool_call", **_call),
        {"id": 0, "method": "session/request_permission", "params": _ask},
        _update("tool_call_update", toolCallId="1", status="completed", content=_content),
        {"method": "$/cancel_request", "params": {"requestId": 7}},
        _update("agent_message_chunk", content=_resource),
        _update("plan", entries=[{"content": "c", "status": "pending", "priority": "low"}]),
        _update("config_option_update", configOptions=_options),
        _update("current_mode_update", currentModeId="a"),
        _update("usage_update", used=1, size=2, cost={"amount": 1.5, "currency": "USD"}),
        _update("notice", title="t", severity="info", description="d"),
        {"id": 3, "result": {"stopReason": "end_turn", "usage": {"totalTokens": 1}}},
    ],
]


def stream_of(messages):
    def encode(message):
        return json.dumps(message, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    return [b"".join(map(encode, part)) for part in messages]


class _Playback(trio.abc.Stream):
    """Each request that is sent releases the next part, in pieces of the sizes given."""

    def __init__(self, parts, cuts):
        self.parts, self.cuts, self.ready = iter(parts), itertools.cycle(cuts), b""
        self.released = trio.Event()

    async def send_all(self, data):
        if b'"method"' in data and b'"id"' in data:
            self.ready += next(self.parts, b"")
            self.released.set()

    async def receive_some(self, max_bytes=None):
        await trio.lowlevel.checkpoint()
        while not self.ready:
            self.released = trio.Event()
            await self.released.wait()
        size = min(next(self.cuts), max_bytes)
        data, self.ready = self.ready[:size], self.ready[size:]
        return data

    async def wait_send_all_might_not_block(self):
        raise NotImplementedError

    async def aclose(self):
        raise NotImplementedError


@attrs.define
class _Playing(harness.Runtime):
    stream: _Playback
    id: str = "playback"

    @asynccontextmanager
    async def connect(self, settings):
        yield self.stream


async def play(parts, cuts=(65536,)):
    """The turn's events. An error that the library logs is a failure."""
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = errors.append
    logging.getLogger("harness").addHandler(handler)
    try:
        async with harness.open_client(_Playing(_Playback(parts, cuts))) as client:
            events = await events_of(client.prompt("go"))
            _check_strings(client.notices())
    finally:
        logging.getLogger("harness").removeHandler(handler)
    assert not errors, errors[0].exc_info
    return events


def check(events):
    assert [event.terminal for event in events] == [False] * (len(events) - 1) + [True]
    # This agent never hangs up, so a lost connection is a reader that crashed.
    cause = getattr(events[-1], "cause", None)
    assert not isinstance(cause, harness.ConnectionLost), cause
    assert "Error(" not in str(cause) or isinstance(cause, harness.AgentError), cause
    _check_strings([events, str(cause)])


def _check_strings(value):
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            value.encode()
        elif isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list | tuple):
            pending += value
        elif attrs.has(type(value)):
            pending += attrs.astuple(value, recurse=False)
