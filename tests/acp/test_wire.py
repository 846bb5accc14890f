"""Properties of framing and decoding, through the whole client."""

import json

import orjson
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import harness
from harness import Completed, Text
from harness._acp.rpc import Peer

from ..helpers import failure
from .traffic import MESSAGES, check, play, stream_of

_text = st.text(st.characters(exclude_categories=()), max_size=6)
_word = st.sampled_from(["s", "text", "1", "session/update", "tool_call", "image", "model"])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _text | _word,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(_word, values, max_size=3),
    max_leaves=5,
)
quick = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def positions(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from positions(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


@quick
@given(cuts=st.lists(st.integers(1, 300), min_size=1, max_size=20), crlf=st.booleans())
async def test_any_split_of_the_bytes_gives_the_same_events(autojump_clock, cuts, crlf):
    stream = stream_of(MESSAGES)
    whole = await play(stream)
    assert Text("é😀") in whole
    assert isinstance(whole[-1], Completed)
    if crlf:
        stream = [part.replace(b"\n", b"\r\n") for part in stream]
    assert await play(stream, cuts) == whole


@settings(quick, max_examples=max(settings().max_examples, 1500))
@given(path=st.sampled_from([p for p in positions(MESSAGES) if len(p) > 1]), value=json_values)
async def test_no_value_in_any_position_crashes_the_reader_or_hangs_a_turn(
    autojump_clock, path, value
):
    events = await play(stream_of(replaced(MESSAGES, path, value)))
    check(events)
    # Only an answer that is no longer an answer may leave the turn to its deadline.
    if path[0] == 2 and path[1] < len(MESSAGES[2]) - 1 and path[2:] != ("method",):
        assert isinstance(events[-1], Completed)


@pytest.mark.parametrize("value", [None, True, -1, 1e400, 10**30, "", "\ud800", [], [[]], {}])
async def test_each_kind_of_value_in_every_position(autojump_clock, value):
    for path in positions(MESSAGES):
        if len(path) > 1:
            check(await play(stream_of(replaced(MESSAGES, path, value))))


@pytest.mark.parametrize("depth", [200, 900, 100_000])
async def test_deep_nesting_ends_the_turn_one_way_or_another(autojump_clock, depth):
    for path in [(2, 2, "params", "update", "rawInput"), (2, -1, "result", "usage")]:
        stream = stream_of(replaced(MESSAGES, path, "deep"))
        stream[2] = stream[2].replace(b'"deep"', b"[" * depth + b"]" * depth)
        end = (await play(stream))[-1]
        assert isinstance(end, Completed) or failure(end) is harness.LimitExceeded
    error = {"jsonrpc": "2.0", "id": 3, "error": {"data": "deep"}}
    stream[2] = json.dumps(error).encode().replace(b'"deep"', b"[" * depth + b"]" * depth) + b"\n"
    assert failure((await play(stream))[-1]) in (harness.AgentError, harness.LimitExceeded)


async def test_an_invalid_byte_becomes_a_replacement_character(autojump_clock):
    stream = stream_of(MESSAGES)
    stream[2] = stream[2].replace("é".encode(), b"\xff")
    assert Text("\ufffd😀") in await play(stream)


async def test_skipping_a_dropped_backlog_skips_nothing_else():
    heard = []
    peer = Peer(print, None, str)
    peer.routes["gone"] = lambda update: heard.append("gone") or update["content"]["text"]
    peer.routes["live"] = lambda update: heard.append(update["content"]["text"])

    def line(session, text):
        update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
        params = {"sessionId": session, "update": update}
        return orjson.dumps({"method": "session/update", "params": params})

    peer.feed([line("gone", "a"), line("gone", "b"), line("live", "c"), line("gone", "d")])
    peer.feed([line("gone", "e")])
    assert heard == ["gone", "c", "gone"]
