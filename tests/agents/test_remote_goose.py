"""`goose serve`, reached over its WebSocket."""

import functools
import os
import socket
from contextlib import asynccontextmanager

import pytest
import trio

import harness
from harness._util.groups import open_service_nursery
from harness.testing import Reply, ScriptedModel, ToolUse, scratch_env

from ..conftest import need
from ..installs import AGENTS
from ..transport.remote import Relay, serving

pytestmark = pytest.mark.agents


@asynccontextmanager
async def goose_serving(model, folder):
    # The binary itself: its Node launcher would stand between it and our signal.
    [goose] = need(AGENTS["goose"]).files.parent.glob("goose-binary-*/bin/goose")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = scratch_env(folder / "home") | {
        "PATH": os.defpath,
        "GOOSE_DISABLE_KEYRING": "1",
        "GOOSE_TELEMETRY_OFF": "1",
        "GOOSE_SERVER__SECRET_KEY": "sesame",
        "GOOSE_PROVIDER": "openai",
        "GOOSE_MODEL": "scripted-a",
        "OPENAI_HOST": model.base_url.removesuffix("/v1"),
        "OPENAI_API_KEY": model.api_key,
    }
    command = [goose, "serve", "--port", str(port), "--with-builtin", "developer"]
    async with open_service_nursery() as nursery:
        nursery.start_soon(functools.partial(trio.run_process, command, env=env, cwd=folder))
        while True:
            try:
                await (await trio.open_tcp_stream("127.0.0.1", port)).aclose()
                break
            except OSError:
                await trio.sleep(0.05)
        yield port


async def test_goose_serve(tmp_path):
    model = ScriptedModel(default=Reply("Hello"))
    model.on("hang", Reply("Wait", hang=True))
    model.on("chatter", Reply(["old "] * 6000, pause=0.01))
    model.on("touch", Reply(tool=ToolUse("shell", {"command": "touch made"})))
    model.on("slowly", Reply(["new "] * 10, pause=0.03))
    async with (
        model.serving(),
        goose_serving(model, tmp_path) as port,
        serving(relay := Relay(port)) as relayed,
    ):
        url = f"ws://127.0.0.1:{relayed}/acp"
        async with harness.open_client(url, workspace=tmp_path) as client:
            with pytest.raises(harness.AuthRequired):
                await client.prompt("Hi").call()
        agent = harness.WebSocket(url, headers={"X-Secret-Key": "sesame"})
        async with harness.open_client(agent, workspace=tmp_path) as client:
            session = client.prompt().session("s")
            assert (await session.user("Remember kiwi").call()).content == "Hello"
            async with session.user("hang").stream() as turn:
                await anext(turn.content())
            await model.requests[-1].hung_up.wait()

            async with session.user("chatter").stream() as turn:
                await anext(turn.content())
                relay.drop()
                with pytest.raises(harness.ConnectionLost):
                    [text async for text in turn.content()]
            assert (await session.user("slowly").call()).content == "new " * 10
            assert "Remember kiwi" in model.requests[-1].text

            for prompt in (session, client.prompt()):  # Reattached, and new.
                assert (await prompt.user("touch").call()).refused
            assert not (tmp_path / "made").exists()
            assert (await client.open_session("s")).configuration.applied("mode") == "approve"
