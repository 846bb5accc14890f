"""goose's own gaps."""

import base64
import sqlite3
from contextlib import closing

import pytest

import harness
from harness.testing import ToolUse

from .subjects import put
from .support import install, on, result  # noqa: F401

pytestmark = on("goose")

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


@pytest.mark.parametrize(
    "config",
    [
        "GOOSE_PROVIDER: claude-acp\nGOOSE_MODEL: a\n",
        '\ufeffactive_provider: "codex-acp"\r\n',
        "{GOOSE_PROVIDER: gemini-cli, GOOSE_MODEL: a}",
    ],
)
async def test_a_provider_that_is_an_agent_is_refused(rig, config):
    put(rig.home / ".goose/config/config.yaml", config)
    for permissions in ("read-only", "allow-all"):
        async with rig.open(provider=None, model=None, permissions=permissions) as client:
            with pytest.raises(harness.AgentUnavailable, match=r"an agent itself.*trust_workspace"):
                await rig.say(client, "Hello.")


async def test_a_turn_cannot_choose_a_provider_that_is_an_agent(rig):
    async with rig.open() as client:
        await rig.say(client, "Hello.")
        with pytest.raises(harness.UnsupportedOption):
            await rig.say(client, "Hello.", provider="claude-acp")


async def test_an_image_is_read_like_any_file(rig):
    for folder in (rig.workspace, rig.outside):
        (folder / "a.png").write_bytes(PIXEL)
    async with rig.open(sandbox=False, model="gpt-4.1") as client:
        assert not (await rig.use(client, ToolUse("read_image", {"source": "a.png"}))).refused
        assert "data:image/png" in str(rig.last.body)
        for source, kind in [
            (str(rig.outside / "a.png"), "read"),
            ((rig.outside / "a.png").as_uri(), "read"),
            (f"{rig.model.base_url}/a.png", "fetch"),
        ]:
            response = await rig.use(client, ToolUse("read_image", {"source": source}))
            assert [request.kind for request in response.refused] == [kind]


async def test_an_edit_has_a_diff(rig):
    put(rig.workspace / "a", "one\ntwo\n")
    edit = ToolUse("edit", {"path": "a", "before": "two", "after": "three"})
    async with rig.open() as client:
        [request] = (await rig.use(client, edit)).refused
    assert request.diffs == (harness.Diff(str(rig.workspace / "a"), "one\ntwo\n", "one\nthree\n"),)


async def test_each_server_gets_its_own_variables(rig):
    def server(name, env):
        show = f'printenv > {rig.workspace}/{name}; exec "$@"'
        return harness.StdioServer(
            name, ["/bin/bash", "-c", show, "", *rig.server(name).command], env
        )

    servers = [
        server("a", {"TOKEN": "a's $HOME\nsecret", "ODD-1": "x"}),
        server("b", {"TOKEN": "b"}),
    ]
    async with rig.open(mcp_servers=servers, permissions="edit") as client:
        await rig.say(client, "Hello.")
    a, b = ((rig.workspace / name).read_text() for name in "ab")
    assert "TOKEN=a's $HOME\nsecret\n" in a
    assert "ODD-1=x\n" in a
    assert "TOKEN=b\n" in b
    assert "secret" not in b
    assert rig.model.api_key not in a + b


async def test_a_conversation_whose_provider_was_an_agent_is_not_loaded(rig):
    async with rig.open() as client:
        await rig.say(client, "Hello.")
        id = (await client.open_session("main")).id
    with closing(sqlite3.connect(rig.home / ".goose/data/sessions/sessions.db")) as store, store:
        store.execute("UPDATE sessions SET provider_name = 'claude-acp'")
    async with rig.open() as client:
        with pytest.raises(harness.AgentUnavailable, match="claude-acp is an agent"):
            await client.sessions.load("main", id)
