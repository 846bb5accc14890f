"""Peers that share no code with us."""

import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import jsonschema
import pytest
import trio
import trio.testing
import trio_jsonrpc
from trio_jsonrpc.transport.memory import MemoryTransport

import harness
from harness import open_client
from harness.testing import Ask, Call, OnCancel, Sleep

from .. import installs
from ..conftest import need
from ..helpers import Tapped, ask_and_go_on, say, usual_agent


async def test_an_agent_on_the_official_sdk():
    async with open_client([sys.executable, Path(__file__).with_name("sdk_agent.py")]) as client:
        assert await say(client, "one") == "one"
        async with client.prompt("wait").session("s").stream() as turn:
            assert await anext(turn) == harness.Text("waiting")
        assert await say(client, "ask") == "reject_once"
        with pytest.raises(harness.AgentError, match="slow down") as raised:
            await say(client, "fail")
        assert (raised.value.code, raised.value.data) == (429, {"retry": 1})
        assert await say(client, "two") == "one wait ask fail two"
        assert (await client.harness_info()).name == "sdk-agent"


@asynccontextmanager
async def jsonrpc_pair():
    to_peer, from_us = trio.open_memory_channel(10)
    to_us, from_peer = trio.open_memory_channel(10)
    async with trio_jsonrpc.serve_jsonrpc_memory(to_us, from_us) as peer:
        yield MemoryTransport(to_peer, from_peer), peer


async def test_a_peer_on_trio_jsonrpc(autojump_clock):
    async def act(peer):
        async def chunk(text):
            update = {"sessionUpdate": "agent_message_chunk"}
            update["content"] = {"type": "text", "text": text}
            await peer.notify("session/update", {"sessionId": "s", "update": update})

        results = {"initialize": {"protocolVersion": 1}, "session/new": {"sessionId": "s"}}
        waiting = None
        async for request in peer.iter_requests():
            if request.method in results:
                await peer.respond_with_result(request, results[request.method])
            elif request.method == "session/cancel":
                await chunk("late")
                await peer.respond_with_result(waiting, {"stopReason": "cancelled"})
            elif request.params["prompt"][0]["text"] == "wait":
                waiting = request
            else:
                with pytest.raises(trio_jsonrpc.JsonRpcMethodNotFoundError):
                    await peer.request("no/such", {})
                await chunk("hello")
                await peer.respond_with_result(request, {"stopReason": "end_turn"})

    async with jsonrpc_pair() as (transport, peer), trio.open_nursery() as nursery:
        nursery.start_soon(act, peer)
        async with open_client(transport) as client:
            with pytest.raises(harness.TurnTimeout):
                await say(client, "wait", timeout=1)
            assert await say(client, "go") == "hello"
        nursery.cancel_scope.cancel()


async def test_why_trio_jsonrpcs_connection_does_not_carry_turns(autojump_clock):
    """The reasons that the architecture page gives."""

    async def outcome_of(*replies, cancel_first=False):
        to_peer, requests = trio.open_memory_channel(10)
        to_us, from_peer = trio.open_memory_channel(10)

        async def reply():
            with to_us:
                for body in replies:
                    id = json.loads(await requests.receive())["id"]
                    await trio.sleep(2)
                    await to_us.send(json.dumps({"jsonrpc": "2.0", "id": id, **body}).encode())

        async with trio.open_nursery() as nursery:
            connection = trio_jsonrpc.main.jsonrpc_client(
                MemoryTransport(to_peer, from_peer), nursery
            )
            nursery.start_soon(reply)
            outcome = "hangs"
            if cancel_first:
                with trio.move_on_after(1):
                    await connection.request("first")
            with trio.move_on_after(1000):
                try:
                    outcome = await connection.request("call")
                except trio_jsonrpc.JsonRpcException as error:
                    outcome = error.code
            nursery.cancel_scope.cancel()
        return outcome

    assert await outcome_of({"result": "fine"}) == "fine"
    assert await outcome_of({"result": 1}, {"result": 2}, cancel_first=True) == "hangs"
    assert await outcome_of({"result": None}) == "hangs"
    assert await outcome_of() == "hangs"
    assert await outcome_of({"error": {"code": 429, "message": "slow down"}}) != 429


@pytest.mark.agents
async def test_every_message_that_we_send_fits_the_schema(tmp_path):
    stable, unstable = (
        json.loads((need(installs.SCHEMA).files / "schema" / "v1" / name).read_text())["$defs"]
        for name in ("schema.json", "schema.unstable.json")
    )
    definitions = unstable | stable  # session/fork is not yet stable.
    (tmp_path / "a.txt").write_text("text")
    terminal = {"command": "true"}
    question = {"mode": "form", "message": "?", "requestedSchema": {"type": "object"}}
    agent = usual_agent(page_size=1).on("cancel", OnCancel([ask_and_go_on()]), Ask("rm"), Sleep())
    agent.on(
        "requests",
        Call("no/such"),
        Call("fs/read_text_file", {"path": str(tmp_path / "a.txt")}),
        Call("fs/write_text_file", {"path": str(tmp_path / "b.txt"), "content": "x"}),
        Call("terminal/create", terminal),
        Call("elicitation/create", question),
    )
    runtime = Tapped(agent)
    files = {"readTextFile": True, "writeTextFile": True}
    runtime.client_capabilities = lambda _: {"fs": files, "terminal": True}
    servers = [
        harness.StdioServer("local", ["/bin/server", "-x"], {"A": "b"}),
        harness.HttpServer("web", "http://127.0.0.1:1/mcp", {"A": "b"}),
    ]

    async def answer(question):
        return {"a": 1}

    settings = {"workspace": tmp_path, "permissions": "allow-all", "on_question": answer}
    async with open_client(runtime, model="large", mcp_servers=servers, **settings) as client:
        sessions = client.sessions
        await say(client, "requests")
        async with client.prompt("cancel").session("s").stream():
            await trio.testing.wait_all_tasks_blocked()
        picture = client.prompt("look").attach(b"\x89PNG", mime_type="image/png")
        await picture.attach(tmp_path / "a.txt").call()
        await sessions.fork("s", "fork")
        await sessions.close("s")
        first, *_ = await sessions.list()
        await sessions.load("s", first.id)
        await sessions.delete(first.id)

    def validate(value, method, side, kinds):
        [name] = [
            name
            for name, definition in definitions.items()
            if (definition.get("x-method"), definition.get("x-side")) == (method, side)
            and name.endswith(kinds)
        ]
        jsonschema.validate(value, {"$ref": f"#/$defs/{name}", "$defs": definitions})
        checked.add(method)

    checked, asked = set(), {}
    for way, message in runtime.wires[0]:
        if way == "received":
            asked[message.get("id")] = message.get("method")
        elif way == "sent":
            assert message["jsonrpc"] == "2.0"
            if "method" in message:
                validate(message["params"], message["method"], "agent", ("Request", "Notification"))
            elif "result" in message:
                validate(message["result"], asked[message["id"]], "client", "Response")
            else:
                jsonschema.validate(
                    message["error"], {**definitions["Error"], "$defs": definitions}
                )
    own = {"new", "prompt", "cancel", "set_config_option", "request_permission"}
    assert checked == {
        *harness.Operation,
        *(f"session/{name}" for name in own),
        *("initialize", "fs/read_text_file", "fs/write_text_file"),
        *("terminal/create", "elicitation/create"),
    }
