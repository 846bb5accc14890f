import functools
import re
import sys

import httpx
import hypercorn.trio
import hypothesis
import pytest
import trio
import trio.testing
from hypothesis import strategies

import harness
from harness._util.groups import open_service_nursery
from harness.http import Tokens, create_app, serve
from harness.http._streams import EventStream
from harness.testing import Say, ScriptedAgent, Sleep, Think, Tool

from .support import (
    PATIENCE,
    TOKENS,
    connect,
    curl,
    events,
    open_site,
    raw_post,
    read_until,
    scripted,
    until,
)

AWKWARD = ["\n", "\r", "\r\n", " ", ":", "data: x", "event: y", "id:1", "\u2028\x85\0", "\ufeff😀"]
AS_ALICE = [
    "-H",
    f"Authorization: Bearer {TOKENS['alice']}",
    "-H",
    "Content-Type: application/json",
]


def writes_of(*steps, write_seconds=0):
    """What a stream writes for these steps, on a mock clock."""
    writes = []

    async def send(message):
        writes.append(message.get("body", b"").decode())
        await trio.sleep(write_seconds)

    async def main():
        async with (
            harness.open_client(ScriptedAgent(*steps)) as client,
            client.prompt("go").stream() as turn,
        ):
            await EventStream(turn, 15).run(trio.sleep_forever, send)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    return list(filter(None, writes))


@hypothesis.given(
    strategies.lists(strategies.tuples(strategies.sampled_from(AWKWARD), strategies.booleans()))
)
def test_text_survives_a_parser(pieces):
    writes = writes_of(Say(""), *(Say(text, pause=int(pause)) for text, pause in pieces))
    said = "".join(text for text, _ in pieces)
    assert "".join(events("".join(writes))) == re.sub("\r\n?", "\n", said)


def test_comments_fill_a_silence_but_only_after_the_first_text():
    writes = writes_of(Sleep(100), Say("a"), Sleep(40), Say("b"))
    assert writes == ["data: a\n\n", ": keep-alive\n\n", ": keep-alive\n\n", "data: b\n\n"]


def test_text_that_queues_behind_a_slow_reader_is_one_write():
    writes = writes_of(Say("x", repeat=1000, pause=0.001), write_seconds=10)
    assert len(writes) == 2
    assert "".join(events("".join(writes))) == "x" * 1000


def test_a_reader_who_never_catches_up_meets_the_turns_limit():
    with pytest.raises(harness.LimitExceeded):
        writes_of(Say("x" * 2**20, repeat=80, pause=0.001), write_seconds=10)


async def test_only_the_answer_is_streamed():
    text = " é😀\n\ndata: x\n" * 20_000
    agent = ScriptedAgent(Think("hm"), Tool("/private"), Say(text, repeat=3)).on(
        "mute", Think("hm")
    )
    async with open_site(agent) as site:
        response = await site.post("go", "stream")
        mute = await site.post("mute", "stream")
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert "".join(events(response.text)) == text * 3
    assert (mute.status_code, mute.text) == (200, "")


@pytest.mark.parametrize("extra", [b"", b"\r\n"])
async def test_hanging_up_in_the_middle_cancels_the_turn(extra):
    async with open_site() as site:
        async with await site.raw(raw_post("stream", prompt="talk on") + extra) as stream:
            await read_until(stream, b"data: first\n\n")
        await site.cancelled()


async def test_a_late_failure_aborts_the_connection(caplog):
    async with open_site() as site:
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
            await site.post("break off", "stream")
        done = await curl(*AS_ALICE, "-d", '{"prompt": "break off"}', f"{site.url}/api/acp/stream")
    assert (done.returncode, done.stdout) == (18, b"data: partial words\n\n")
    assert "Traceback" not in caplog.text


async def test_a_client_that_offers_http2_still_sees_the_abort():
    async with open_site() as site:
        stream = [*AS_ALICE, "-d", '{"prompt": "break off"}', f"{site.url}/api/acp/stream"]
        # Only a request with no body can be upgraded, and the stream then reuses its connection.
        upgraded = await curl("--http2", f"{site.url}/api/acp/health", "--next", "--http2", *stream)
        assumed = await curl("--http2-prior-knowledge", *stream)
    assert upgraded.returncode == 18
    assert upgraded.stdout.endswith(b"data: partial words\n\n")
    assert assumed.returncode not in (0, 28)  # 28 is curl's own timeout.


@pytest.mark.parametrize("version", ["--http1.0", "--http2-prior-knowledge"])
async def test_plain_hypercorn_refuses_a_stream_that_it_could_not_abort(version):
    config = hypercorn.Config.from_mapping(bind="127.0.0.1:0", errorlog=None)
    async with harness.open_client(scripted()) as client, open_service_nursery() as nursery:
        app = create_app(client, authenticate=Tokens(TOKENS))
        [url] = await nursery.start(hypercorn.trio.serve, app, config)
        ask = [version, *AS_ALICE, "-w", " %{http_code}", "-d", '{"prompt": "hello"}']
        assert (await curl(*ask, f"{url}/api/acp/stream")).stdout.endswith(b" 505")
        assert (await curl(*ask, f"{url}/api/acp/prompt")).stdout.endswith(b" 200")


async def test_stopping_is_bounded_even_by_a_caller_who_does_not_read():
    agent = scripted().on("flood", Say("x" * 2**20, repeat=30), Sleep())
    stop = trio.Event()
    async with harness.open_client(agent) as client:
        app = create_app(client, authenticate=Tokens(TOKENS))
        with trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                run = functools.partial(serve, app, port=0, until=stop.wait, shutdown_grace=0.5)
                url = await nursery.start(run)
                stream = await trio.open_tcp_stream("127.0.0.1", httpx.URL(url).port)
                await stream.send_all(raw_post("stream", prompt="flood"))
                await stream.receive_some(1)
                async with connect(f"{url}/api/acp/") as http:
                    assert (await http.post("prompt", json={"prompt": "others go on"})).is_success
                stop.set()
        await stream.aclose()
        await until(lambda: agent.params("session/cancel"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
async def test_a_caller_who_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr("harness.http._server._STALL_MILLISECONDS", 200)
    async with (
        open_site(ScriptedAgent(Say("x" * 2**20, repeat=30), Sleep())) as site,
        await site.raw(raw_post("stream", prompt="go")),
    ):
        await site.cancelled()
