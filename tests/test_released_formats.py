"""What release 0.1.0 stored keeps opening.

Its own code wrote the state folder and the recordings in `released/`, and reads the config files
there. Never write them again: a later format gets files of its own beside them.
"""

import dataclasses
import datetime
import enum
import math
import os
import pty
import select
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import attrs
import pytest

import harness
from harness import Completed, Rule, Text, Thought, TokenUsage
from harness.testing import Recall, ScriptedAgent, replay

from .helpers import events_of
from .http.support import ALICE, PATIENCE, connect, open_served

# Names are kept by the agent's command, and this one is the same on every machine.
COMMAND = ["sh", "-c", 'eval "exec $AGENT"']
NAMES = {  # By scopes and principal. The program that had "held" open was killed.
    ((), None): ["chat", "held", "v1.2_b-c"],
    ((), "ann"): ["chat"],
    ((), "bøb@example.com"): ["chat"],
    (("billing",), None): ["chat"],
    (("billing", "eu"), "ann"): ["chat"],
    (("http",), "alice"): ["chat"],
    (("billing",), "ann"): [],
}


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy of the files, with the stored workspaces moved to `config/work` and `other`."""
    folder = shutil.copytree(Path(__file__).with_name("released"), tmp_path.resolve() / "released")
    with closing(sqlite3.connect(folder / "state/sessions.sqlite3")) as store, store:
        for stored, here in [("/srv", folder / "config/work"), ("/mnt", folder / "other")]:
            here.mkdir()
            move = "UPDATE sessions SET workspace = ? WHERE workspace = ?"
            store.execute(move, (str(here), stored))
    monkeypatch.setenv("AGENT", shlex.join(ScriptedAgent(Recall()).command(folder / "agent")))
    return folder


def stored_client(folder, workspace="config/work"):
    program, _, *files = shlex.split(os.environ["AGENT"])
    # The sandbox lends what a variable names.
    env = {"AGENT": os.environ["AGENT"]} | {f"PATH_{n}": p for n, p in enumerate([program, *files])}
    return harness.open_client(
        COMMAND, env=env, workspace=folder / workspace, state_dir=folder / "state"
    )


async def test_every_name_goes_on_with_its_own_conversation(released):
    for later in ([], ["recall"]):  # The second time, the store is as this release has left it.
        async with stored_client(released) as client:
            for (scopes, principal), names in NAMES.items():
                view = client
                for scope in scopes:
                    view = view.scoped(scope)
                assert list(await view.sessions.names(principal=principal)) == names
                for name in names:
                    prompt = view.prompt("recall").session(name).principal(principal)
                    said = (await prompt.wait_if_busy(5).call()).content
                    assert said.split(" | ") == [
                        f"I am {'/'.join(scopes)}:{principal}:{name}",
                        *later,
                    ]
    async with stored_client(released, "other") as client:
        assert await client.sessions.names() == {"chat": "d2d9f23b0c3543d59872cc44b44d475e"}
        assert (await client.prompt("recall").session("chat").call()).content == "I am elsewhere"


def test_the_chat_history_is_offered_again(released):
    def see(text):
        shown = b""
        while text.encode() not in shown:
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 999)

    argv = [sys.executable, "-m", "harness._cli", "chat", "--command", os.environ["AGENT"]]
    argv += ["--state-dir", released / "state", "--workspace", released / "other"]
    env = {"HOME": str(released), "PATH": os.environ["PATH"], "LANG": "C.UTF-8", "TERM": "xterm"}
    ours, theirs = pty.openpty()
    with subprocess.Popen(argv, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as chat:
        try:
            see("> ")
            for line in ["où est le héron?", "first line"]:
                os.write(ours, b"\x10")  # Ctrl-P, for the line before.
                see(line)
        finally:
            chat.terminate()
            os.close(ours)
            os.close(theirs)


class Severity(enum.Enum):
    NIT = "nit"
    BLOCKER = "blocker"


@attrs.frozen
class Finding:
    path: str
    severity: Severity
    lines: tuple[int, int] | None = None


@dataclasses.dataclass
class Verdict:
    """The result of a review."""

    approve: Annotated[bool, "True only if there is no blocker."]
    findings: list[Finding]
    due: datetime.date | Literal["never"] = "never"
    scores: dict[str, float] = dataclasses.field(default_factory=dict)


async def test_a_scripted_agents_recording(released):
    async with harness.open_client(replay(released / "recordings/scripted.jsonl")) as client:
        session = client.prompt().session("s")
        events = await events_of(session.user("Clean up"))
        assert (events[0], events[1].title, events[2].output) == (Thought("Hm."), "ls", "build")
        usage = TokenUsage(input_tokens=5)
        assert events[-2:] == [Text("I may not. 🙂"), Completed("end_turn", usage)]
        assert (await session.user("What did I say?").call()).content == "Clean up"
        # Both the schema and the words of the repair are in the recorded prompts.
        verdict = (await client.prompt("Review").call(output=Verdict)).output
        assert verdict == Verdict(False, [Finding("a.py", Severity.BLOCKER, (1, 2))])
        with pytest.raises(harness.ConnectionLost) as lost:
            await client.prompt("Die").call()
        assert "closed the connection" in str(lost.value)


async def test_a_real_agents_recording(released):
    agent, notes = replay(released / "recordings/opencode.jsonl"), str(released / "notes.txt")
    settings = {"workspace": released, "permissions": "edit", "model": "scripted-a"}
    provider = harness.Provider(base_url="https://models.example.com/v1", api_key="unused-key")
    async with harness.open_client(agent, provider=provider, **settings) as client:
        started, given, asked, done, *rest = await events_of(client.prompt("Write the notes"))
    assert (started.name, started.kind) == ("write", "edit")
    assert given.input == {"filePath": notes, "content": "heron"}
    assert asked.diffs == (harness.Diff(notes, "", "heron"),)
    assert (done.id, done.status, done.output) == (
        started.id,
        "completed",
        "Wrote file successfully.",
    )
    end = Completed("end_turn", TokenUsage(input_tokens=100, output_tokens=10, total_tokens=110))
    assert rest == [Thought("That worked."), Text("It is "), Text("written."), end]


def test_a_config_file_with_every_setting(released, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "model-key")
    monkeypatch.setenv("DOCS_TOKEN", "docs-token")
    folder = released / "config"
    assert harness.Settings.from_toml(folder / "named.toml") == harness.Settings(
        executable=str(folder / "bin/opencode"),
        workspace=folder / "work",
        agent_workspace="/mounted/work",
        state_dir=folder / "state",
        timeout=5400,
        idle_timeout=90,
        cancel_grace=1.5,
        start_timeout=math.inf,
        model="qwen3-coder",
        mode="plan",
        system_prompt="Réponds en français.",
        on_unsupported="warn",
        trust_workspace=True,
        provider=harness.Provider(
            id="house",
            base_url="https://models.example.com/v1",
            api_key="model-key",
            headers={"X-Team": "core"},
        ),
        permissions=harness.Policy(
            "edit",
            allow=[Rule(command="git diff"), Rule(server="docs", tool="search")],
            deny=[Rule(kind="edit", path="migrations")],
        ),
        mcp_servers=[
            harness.HttpServer(
                "docs",
                "https://docs.example.com/mcp",
                headers={"Authorization": "Bearer docs-token"},
            ),
            harness.StdioServer(
                "tickets", [str(folder / "tickets-server"), "--stdio"], env={"LOG": "0"}
            ),
        ],
        pool=harness.Pool(
            max_processes=3, sessions_per_process=8, warm=1, session_ttl=172_800, process_ttl=30
        ),
        env={"EDITOR": "true"},
        agent_config={"compaction": {"auto": False}},
    )
    config = harness.Config.load(folder / "named.toml")
    assert (config.agent, config.http["jwt"]["audience"]) == ("opencode", "coding-agent")


async def test_a_config_file_serves_the_stored_names(released):
    async with open_served(released, "--config", released / "config/served.toml") as served:
        async with connect(f"{served.url}/agent/", ALICE) as http:
            ask = {"prompt": "recall", "session": "chat", "model": "large"}
            assert (await http.post("prompt", json=ask)).json()["content"] == "I am http:alice:chat"
            assert (await http.post("prompt", json={"prompt": "x" * 21})).is_client_error
        async with connect(f"{served.url}/agent/", {"Host": "agent.example.com"}) as stranger:
            assert (await stranger.get("sessions")).json() == []


async def test_a_recording_replays_as_it_was_though_the_policy_has_changed(
    autojump_clock, tmp_path
):
    # OpenCode 2 stopped at two refusals, and in the last turn it was allowed to read a .env file.
    agent = replay(Path(__file__).with_name("released") / "recordings/opencode-refusals.jsonl")
    provider = harness.Provider(base_url="http://127.0.0.1:1/v1")
    settings = harness.Settings(workspace=tmp_path, provider=provider, model="scripted-a")
    async with harness.open_client(agent, settings) as client:
        answers = [await client.prompt(f"T{n}.").session("s").call() for n in range(6)]
    stopped = [n for n, answer in enumerate(answers) if answer.completion.reason == "cancelled"]
    assert (stopped, answers[-1].content) == ([2, 4], "Done.")
