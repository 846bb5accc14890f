"""The limit on the JSON values in one message."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

import harness
from harness._acp.codec import SHORT_BYTES
from harness._acp.rpc import Peer
from harness._transport.link import READ_SIZE
from harness._values.limits import MESSAGE_VALUES
from harness.testing import Say, ScriptedAgent, Write

from ..transport.remote import websocket_server


def sending(item, count, brackets=b"[]"):
    items = b",".join([item] * count)
    line = b'{"jsonrpc":"2.0","method":"_x","params":%c%b%c}\n' % (brackets[0], items, brackets[1])
    return ScriptedAgent().on("flood", Write(line), Say("went on"))


@asynccontextmanager
async def reach(agent, transport, folder):
    if transport == "websocket":
        async with websocket_server(agent) as port:
            yield f"ws://127.0.0.1:{port}"
    else:
        yield agent.command(folder) if transport == "child" else agent


@pytest.mark.parametrize("transport", ["memory", "child", "websocket"])
async def test_too_many_cost_the_process_and_no_more(transport, tmp_path):
    async with reach(sending(b"{}", MESSAGE_VALUES), transport, tmp_path) as agent:
        async with harness.open_client(agent) as client:
            with pytest.raises(harness.LimitExceeded, match="1,000,000 JSON values"):
                await client.prompt("flood").call()
            assert (await client.prompt("next").call()).content == "next"


@pytest.mark.parametrize("item", [b"{}", b"[]", b"0", b'""', b'"\xff"', b'"":0'])
async def test_every_kind_of_value_counts_once(item):
    brackets, each = (b"{}", 2) if b":" in item else (b"[]", 1)
    most = (MESSAGE_VALUES - 7) // each  # The envelope is seven values.
    async with harness.open_client(sending(item, most, brackets)) as client:
        assert (await client.prompt("flood").call()).content == "went on"
    async with harness.open_client(sending(item, most + 1, brackets)) as client:
        with pytest.raises(harness.LimitExceeded):
            await client.prompt("flood").call()


@pytest.mark.parametrize("row", ["1,2,3,4,5\n", json.dumps({"a": [{}, "\\"]}) + ","])
async def test_punctuation_in_text_does_not_count(row):
    text = row * (20_000_000 // len(row))
    async with harness.open_client(ScriptedAgent(Say(text))) as client:
        delivered = (await client.prompt("go").call()).content == text
    assert delivered


def test_a_line_within_one_read_needs_no_check():
    assert READ_SIZE <= SHORT_BYTES


@pytest.mark.parametrize("padding", [0, SHORT_BYTES])
@pytest.mark.parametrize("id", [10**30 + 1, 1.5, "é\ud800", "é", True])
def test_an_odd_id_is_answered_exactly(id, padding):
    sent = []
    handler = SimpleNamespace(on_request=lambda request: request.answer({}))
    line = json.dumps({"id": id, "method": "x", "params": "é" * padding}, ensure_ascii=False)
    Peer(sent.append, handler, str).feed([line.encode(errors="backslashreplace")])
    assert json.loads(sent[0])["id"] == id


WORST = r"""
import resource
from harness._acp.rpc import Peer
from harness._values.limits import MESSAGE_BYTES, MESSAGE_VALUES

class Handler:
    def on_request(self, request):
        print(len(request.params["many"]))

resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
# The id is decoded twice, the emoji widens all the text, and the half pair is for the slow decoder.
many = b",".join(b'{"%x":{}}' % n for n in range(MESSAGE_VALUES // 3 - 9))
line = b'{"id":1e99,"method":"x","params":{"many":[%b],"text":"\xf0\x9f\x98\x80\\ud800' % many
line = line.ljust(MESSAGE_BYTES - 3, b"x") + b'"}}'
Peer(print, Handler(), str).feed([line])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_the_worst_allowed_message_is_read_in_two_gibibytes():
    ran = subprocess.run([sys.executable, "-c", WORST], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == (f"{MESSAGE_VALUES // 3 - 9}\n", "")
