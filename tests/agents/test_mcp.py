"""Python tools, per-user credentials and the reviewer, on the real agents."""

import functools
import json
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio

import harness
from harness.testing import Reply, Say, ScriptedAgent, ScriptedModel, Sleep, ToolUse, scratch_env

from ..docs import example
from ..host.mcp_peers import Tracker


def use(server, tool, **arguments):
    """A step that calls an MCP tool, by whatever name the agent has given it."""

    def step(request):
        for name in request.tools:
            if server in name and name.endswith(tool):
                return Reply(tool=ToolUse(name, arguments))
        return Reply(f"{tool} is not among {request.tools}")

    return step


def repeat_the_result(request):
    return Reply(request.tool_results[-1])


def settings_for(install, model, home):
    return {
        "executable": install.executable,
        "env": scratch_env(home),
        "provider": harness.Provider(base_url=model.base_url, api_key=model.api_key),
        "model": "scripted-a",
        "timeout": 180,
        "start_timeout": 180,
    }


@asynccontextmanager
async def open_agent(install, model, folder, **settings):
    (workspace := folder / "workspace").mkdir()
    settings |= settings_for(install, model, folder / "home")
    async with harness.open_client(install.runtime, workspace=workspace, **settings) as client:
        yield client


async def test_python_tools(install, tmp_path):
    waiting, cancelled, denied_calls = trio.Event(), trio.Event(), []

    def lookup_ticket(number: int) -> str:
        """Find a ticket."""
        call = harness.current_call()
        if number != 41:
            raise harness.ToolError(f"there is no ticket {number}")
        return f"ticket {number} for {call.principal} in {call.session}"

    async def wait() -> None:
        """Wait."""
        waiting.set()
        try:
            await trio.sleep_forever()
        finally:
            cancelled.set()

    def forbidden() -> None:
        """Be denied."""
        denied_calls.append(harness.current_call())

    model = ScriptedModel()
    model.on("misbehave", use("app", "forbidden"))
    model.on("find 41", use("app", "lookup_ticket", number=41), repeat_the_result)
    model.on("find 7", use("app", "lookup_ticket", number=7), repeat_the_result)
    model.on("hold on", use("app", "wait"))
    settings = {
        "tools": [lookup_ticket, wait, forbidden],
        "permissions": harness.Policy(deny=[harness.Rule(server="app", tool="forbidden")]),
    }
    async with model.serving(), open_agent(install, model, tmp_path, **settings) as client:

        async def ask(session, text="find 41"):
            return (await client.prompt(text).session(session).principal("ann").call()).content

        assert "ticket 41 for ann in first" in await ask("first")
        assert "there is no ticket 7" in await ask("first", "find 7")
        response = await client.prompt("misbehave").session("first").principal("ann").call()
        assert ([each.name for each in response.refused], denied_calls) == (["forbidden"], [])
        [first] = client.sessions.opened(principal="ann")

        # A later session may get the same process, and one beside it may share that.
        await client.sessions.close("first", principal="ann")
        assert "ticket 41 for ann in second" in await ask("second")
        await client.sessions.load("again", first.id, principal="ann")
        assert "ticket 41 for ann in again" in await ask("again")
        assert "ticket 41 for ann in second" in await ask("second")

        if await client.sessions.supports(harness.Operation.FORK, principal="ann"):
            await client.sessions.close("again", principal="ann")
            await client.sessions.fork("second", "fork", principal="ann")
            assert "ticket 41 for ann in fork" in await ask("fork")

        async with client.prompt("hold on").session("second").principal("ann").stream():
            with trio.fail_after(180):
                await waiting.wait()
        await cancelled.wait()
        assert "ticket 41 for ann in second" in await ask("second")


async def test_each_call_carries_its_own_users_token(install, tmp_path):
    exec(example("mcp-oauth"), manual := {})
    model = ScriptedModel()
    model.on("who am I", use("tracker", "whoami"), repeat_the_result)
    async with (
        Tracker().serving() as tracker,
        model.serving(),
        open_agent(
            install,
            model,
            tmp_path,
            mcp_servers=[harness.HttpServer("tracker", tracker.url)],
            mcp_auth=manual["credentials"],
            permissions=harness.Policy(allow=[harness.Rule(server="tracker")]),
        ) as client,
    ):

        async def ask(user, session="s"):
            response = await client.prompt("who am I").session(session).principal(user).call()
            assert f"signed in as {user}" in response.content

        for user in ("ann", "bob"):
            await tracker.sign_in(manual["oauth"], user)
            await client.open_session("s", principal=user)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, "ann")
            nursery.start_soon(ask, "bob")
        before = dict(tracker.calls)

        tracker.expire("ann")
        await ask("ann")
        await ask("bob")
        after = dict(tracker.calls)
        assert after["ann"] != before["ann"]
        assert after["bob"] == before["bob"]

        # Her sessions share a route, and after the last of them she gets a new one.
        await ask("ann", "other")
        await client.sessions.close("other", principal="ann")
        await ask("ann")
        await client.sessions.close("s", principal="ann")
        await ask("ann", "later")

    assert [tracker.issued[token] for _, token in tracker.calls[2:]] == ["ann", "bob"] + ["ann"] * 3
    held = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    held += [json.dumps(request.body).encode() for request in model.requests]
    assert not [token for token in tracker.issued for data in held if token.encode() in data]


def verdict(grade, *findings):
    return json.dumps({"grade": grade, "findings": findings})


def pull_request(folder, content):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, "-C", folder, *arguments], check=True)

    folder.mkdir()
    git("init", "-qb", "main")
    git("commit", "-qm", "Begin", "--allow-empty")
    git("switch", "-qc", "change")
    (folder / "migrate.sql").write_text(content)
    git("add", ".")
    git("commit", "-qm", "Migrate")
    return str(folder)


async def test_the_reviewer_stops_at_a_blocker(install, tmp_path, capsys):
    def judge(request):
        if "+DROP TABLE users" in request.tool_results[-1]:
            return Reply(f"Here it is: {verdict('blocker', 'drops the users')}")
        return Reply("Let me think.", hang=True)

    exec(example("reviewer"), manual := {"__name__": "review"})
    slow = pull_request(tmp_path / "slow", "SELECT 1\n")
    bad = pull_request(tmp_path / "bad", "DROP TABLE users\n")
    model = ScriptedModel()
    model.on("Review this", use("app", "show_diff"), judge)
    async with model.serving():
        settings = settings_for(install, model, tmp_path / "home")
        async with harness.open_client(install.runtime, workspace=bad, **settings) as client:
            await client.open_session("s")  # As logging in would, this sets up the agent's home.
        assert not await manual["review_all"](install.runtime, "main", [slow, bad], **settings)
    assert capsys.readouterr().out == f"{bad}: blocker\n  'drops the users'\n{slow}: stopped\n"


BLOCKER = verdict("blocker", "migrate.sql drops the users table")


@pytest.mark.parametrize(
    ("answers", "status", "output"),
    [
        ([(0, verdict("clean")), (1, BLOCKER), (99, "")], 1, example("reviewer-output")),
        ([(0, verdict("remarks", "\x1b[2J"))], 0, "pr-1: remarks\n  '\\x1b[2J'\n"),
        ([(0, verdict("fine")), (1, verdict("clean"))], 1, "pr-1: failed: "),
    ],
    ids=["blocker", "remarks", "failure"],
)
def test_the_reviewer_as_a_program(answers, status, output, tmp_path, monkeypatch, capsys):
    agents = {
        f"pr-{number}": ScriptedAgent(Sleep(seconds), Say(text))
        for number, (seconds, text) in enumerate(answers, 1)
    }

    class ByCheckout(ScriptedAgent):
        def connect(self, settings):
            return agents[settings.workspace.name].connect(settings)

    for name in agents:
        (tmp_path / name).mkdir()
    clock = trio.testing.MockClock(autojump_threshold=0)
    monkeypatch.setattr(trio, "run", functools.partial(trio.run, clock=clock))
    monkeypatch.setattr("harness._api.client.runtime_for", lambda _: ByCheckout())
    monkeypatch.setattr(sys, "argv", ["review.py", "opencode", "main", *agents])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exit:
        exec(example("reviewer"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert (exit.value.code, printed[: len(output)]) == (status, output)
    assert ("stopped" in printed) == ("blocker" in printed.split())
    assert not any(agent.running for agent in agents.values())
