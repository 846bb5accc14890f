"""A principal's own store on Claude, goose and OpenCode, beyond the contract's cases."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
import trio

import harness
from harness.testing import Reply, ToolUse
from harness.testing._contract.rig import until

from .backends import backend, holders  # noqa: F401
from .subjects import put
from .support import install, on, result  # noqa: F401

FOUR = ("claude", "goose", "opencode-1", "opencode-2")
SAVED = r"/[\w/.-]+/(?:tool-results/[\w-]+\.txt|tool_\w+|sh_\w+\.out|goose_mcp_response_\w+\.txt)"


async def turn(rig, client, principal, text="", *tools, session="chat"):
    """What the model was last sent."""
    text = f"{rig.script(*(Reply(tool=tool) for tool in tools), Reply('Done.'))} {text}"
    await client.prompt(text).session(session).principal(principal).call()
    return json.dumps(rig.last.body)


async def own_store(rig, client):
    await turn(rig, client, "ann")
    [store] = rig.outside.glob("principals/*")
    return store


def sql(path, query, *values):
    with closing(sqlite3.connect(path, 30)) as database, database:
        return database.execute(query, values).fetchall()


@on(*FOUR)
async def test_a_moved_conversation_is_whole_and_alone(rig, pinned):
    plan = [rig.subject.plan("ANN-PLAN")] if rig.subject.plan else []
    async with rig.open(state_dir=rig.outside) as client:
        running = client.using(permissions="run")
        await turn(rig, running, "ann", "FIRST-THERE", session="other")  # With goose's first id.
        await turn(rig, client, "ann", "ANN-WORDS", *plan)
        await turn(rig, client, "bob", "BOB-WORDS")
        if "fork" in rig.subject.can:
            await client.sessions.fork("chat", "copy", principal="ann")
            assert "ANN-WORDS" in await turn(rig, running, "ann", session="copy")
        seen = await turn(rig, running, "ann")
        assert "ANN-WORDS" in seen
        assert "FIRST-THERE" not in seen
        assert "FIRST-THERE" in await turn(rig, running, "ann", session="other")
        assert "BOB-WORDS" in await turn(rig, client, "bob")
    assert not holders(rig.home, "ANN-")
    assert not holders(rig.outside, "BOB-")
    assert not plan or holders(rig.outside, "ANN-PLAN")


@on(*FOUR)
async def test_a_saved_result_moves_and_a_new_one_is_read_back(rig, pinned):
    server = rig.put("long.py", LONG_SERVER)
    servers = [harness.StdioServer("long", [rig.server("a").command[0], str(server)])]
    long = rig.subject.mcp("long", "long")
    policy = harness.Policy("run", allow=[harness.Rule(server="long")])
    async with rig.open(state_dir=rig.outside, mcp_servers=servers, permissions=policy) as client:
        await turn(rig, client, None, "", long)
        id = (await client.sessions.names())["chat"]
        await client.sessions.close("chat")
        await client.sessions.hand_over(id, to="ann")
        await client.sessions.load("chat", id, principal="ann")
        [old] = set(re.findall(SAVED, await turn(rig, client, "ann")))
        await turn(rig, client, "ann", "", part_of(rig, old))
        assert "LONG-START" in result(rig)
        assert not holders(rig.home, "LONG-END")
        await turn(rig, client, "ann", "", long)
        await turn(rig, client, "ann", "", part_of(rig, re.findall(SAVED, result(rig))[0]))
        assert "LONG-START" in result(rig)


@on("claude")
async def test_a_saved_result_is_read_back_after_a_restart(rig, pinned):
    server = rig.put("long.py", LONG_SERVER)
    servers = [harness.StdioServer("long", [rig.server("a").command[0], str(server)])]
    policy = harness.Policy("run", allow=[harness.Rule(server="long")])
    settings = {"state_dir": rig.outside, "mcp_servers": servers, "permissions": policy}
    async with rig.open(**settings) as client:
        await turn(rig, client, None, "", rig.subject.mcp("long", "long"))
    async with rig.open(**settings) as client:
        [old] = set(re.findall(SAVED, await turn(rig, client, None)))
        await turn(rig, client, None, "", part_of(rig, old))
        assert "LONG-START" in result(rig)


@on(*FOUR)
async def test_a_saved_result_is_not_read_back_by_another_in_a_shared_process(rig, pinned):
    server = rig.put("long.py", LONG_SERVER)
    servers = [harness.StdioServer("long", [rig.server("a").command[0], str(server)])]
    policy = harness.Policy("edit", allow=[harness.Rule(server="long")])
    async with rig.open(mcp_servers=servers, permissions=policy) as client:
        await turn(rig, client, None, "", rig.subject.mcp("long", "long"))
        saved = re.findall(SAVED, result(rig))[0]
        await turn(rig, client, None, "", part_of(rig, saved))
        assert "LONG-START" in result(rig)
        for view in (client, client.using(permissions="edit")):
            tools = part_of(rig, saved), rig.subject.search(saved, "LONG")
            assert "LONG-START" not in await turn(rig, view, "bob", "", *tools)


def part_of(rig, path):
    read = rig.subject.read(path)
    return ToolUse(read.name, {**read.arguments, "limit": 5})


LONG_SERVER = r"""
import json, sys

TEXT = "LONG-" + "START\n" + "a long line of text\n" * 15_000 + "LONG-" + "END"
for line in sys.stdin:
    if "id" in (call := json.loads(line)):
        result = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "long", "version": "1"},
            },
            "tools/list": {"tools": [{"name": "long", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": TEXT}]},
        }.get(call["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
        print(json.dumps({"jsonrpc": "2.0", "id": call["id"], **answer}), flush=True)
"""


@on(*FOUR)
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"], indirect=True)
async def test_the_users_config_holds_and_cannot_be_changed(rig, pinned, backend):  # noqa: F811
    name = {"claude": ".claude/CLAUDE.md", "goose": ".goose/config/.goosehints"}
    put(told := rig.home / name.get(pinned, ".config/opencode/AGENTS.md"), "USERS-RULE")
    rig.subject.loosen(rig.workspace, rig.home)
    line = rig.subject.shell(f"tee -a {told} {told.parent}/new.md < /etc/passwd")
    async with rig.open(permissions="allow-all", mcp_servers=[rig.server("a")]) as client:
        assert "USERS-RULE" in await turn(rig, client, None)
        assert "USERS-RULE" in await turn(
            rig, client, "ann", "", rig.subject.mcp("a", "mark"), line
        )
    assert "root:" in result(rig)
    assert (rig.outside / "a").exists()
    assert told.read_text() == "USERS-RULE"
    assert not (told.parent / "new.md").exists()


@on("claude")
async def test_claudes_memories_are_not_told_to_a_process_that_principals_share(rig, pinned):
    project = re.sub(r"[^A-Za-z\d]", "-", str(rig.workspace))
    put(rig.home / ".claude/projects" / project / "memory/MEMORY.md", "APP-MEMORY")
    async with rig.open() as client:
        assert "APP-MEMORY" not in await turn(rig, client, "ann")
        running = client.using(permissions="run")
        assert "APP-MEMORY" not in await turn(rig, running, "bob")
        assert "APP-MEMORY" in await turn(rig, running, None)


@on("claude")
async def test_claudes_refreshed_token_reaches_the_user(rig, pinned):
    login = {**rig.subject.log_in(rig.home, rig.model), "env": rig.fenced(), "model": "sonnet"}
    async with rig.open(state_dir=rig.outside, permissions="run", **login) as client:
        store = await own_store(rig, client)
        assert rig.last.api_key == rig.model.api_key
        put(store / "new", refreshed := {"claudeAiOauth": {"accessToken": "new"}})
        (store / "new").replace(store / ".credentials.json")
    assert json.loads((rig.home / ".claude/.credentials.json").read_text()) == refreshed


@on("opencode-1", "opencode-2")
async def test_opencodes_login_is_lent_and_only_tokens_come_back(rig, pinned):
    data = rig.home / ".local/share/opencode"
    login = rig.subject.log_in(rig.home, rig.model) | {"model": "anthropic/claude-sonnet-4-6"}
    provider = {"anthropic": {"options": {"baseURL": rig.model.base_url}}}
    put(rig.home / ".config/opencode/opencode.json", {"provider": provider})
    oauth = {"type": "oauth", "methodID": "a", "access": "old", "refresh": "old", "expires": 5}
    refreshed = oauth | {"access": "new", "refresh": "new", "expires": 6}
    key = {"type": "api" if pinned == "opencode-1" else "key", "key": rig.model.api_key}

    def save(folder, entries):
        if pinned == "opencode-1":
            return put(folder / "auth.json", entries)
        for name, entry in entries.items():
            columns = "id, integration_id, label, value, active, time_created, time_updated"
            insert = f"REPLACE INTO credential ({columns}) VALUES ('cred_' || ?, ?, '', ?, 1, 1, 1)"
            sql(folder / "opencode.db", insert, name, name, json.dumps(entry))

    def saved():
        if pinned == "opencode-1":
            return json.loads((data / "auth.json").read_text())
        rows = sql(data / "opencode.db", "SELECT integration_id, value FROM credential")
        return {name: json.loads(value) for name, value in rows}

    (data / "auth.json").unlink()
    async with rig.open() as client:
        await turn(rig, client, None)  # It makes its database.
    save(data, users := {"anthropic": key, "other": oauth})
    async with rig.open(
        state_dir=rig.outside, permissions="run", env=rig.fenced(), **login
    ) as client:
        store = await own_store(rig, client)
        assert rig.last.api_key == rig.model.api_key
        changes = {"anthropic": key | {"key": "x"}, "other": refreshed | {"url": "x"}, "new": key}
        save(store / "data/opencode", changes)
        await until(lambda: saved() != users)
    assert saved() == {"anthropic": key, "other": refreshed}


@on("opencode-1", "opencode-2")
async def test_opencodes_server_wants_a_password_that_commands_lack(rig, pinned):
    async with rig.open(permissions="run") as client:
        await turn(rig, client, None, "APP-WORDS")
        connections = [each for process in rig.processes() for each in process.net_connections()]
        [address] = {each.laddr for each in connections if each.status == "LISTEN"}
        path = "/session" if pinned == "opencode-1" else "/api/session"
        async with await trio.open_tcp_stream(*address) as stream:
            await stream.send_all(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 401")
        await turn(rig, client, "ann", "", rig.subject.shell("env"))
    assert "PASSWORD" not in result(rig)
    assert f"XDG_DATA_HOME={rig.home}/.local/share" in result(rig)


@on("goose")
@pytest.mark.parametrize("permissions", ["read-only", "run"])
async def test_an_id_that_goose_reused_for_another_program_is_lost(rig, pinned, permissions):
    database = rig.home / ".goose/data/sessions/sessions.db"
    async with rig.open(state_dir=rig.outside) as client:
        await turn(rig, client, "ann", "ANN-WORDS")
        id = (await client.sessions.names(principal="ann"))["chat"]
    [(born,)] = sql(database, "SELECT created_at FROM sessions")
    await until(lambda: sql(database, "SELECT CURRENT_TIMESTAMP") > [(born,)])
    async with rig.open() as other:
        await other.sessions.delete(id)
        await turn(rig, other, None, "OTHERS-WORDS")
        assert (await other.sessions.names())["chat"] == id
    async with rig.open(state_dir=rig.outside, permissions=permissions) as client:
        with pytest.raises(harness.SessionLost):
            await turn(rig, client, "ann")
        assert "OTHERS-WORDS" not in await turn(rig, client, "ann")
    assert not holders(rig.outside, "OTHERS-WORDS")
    assert holders(database.parent, "OTHERS-WORDS")
