"""Choosing a back end, and doing without one."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import harness
from harness import Sandbox, _sandbox
from harness._acp.rpc import RequestError
from harness._host import files
from harness._host.terminals import Terminal
from harness._sandbox import backends, seatbelt
from harness._sandbox.reach import Access, Reach
from harness._transport import keeper
from harness.testing import Call, ScriptedAgent

from ..docs import ROOT, blocks
from ..helpers import say
from . import unprivileged
from .backends import use
from .conftest import put

linux = pytest.mark.skipif(sys.platform != "linux", reason="for Linux's back ends")


@pytest.fixture
def none(monkeypatch):
    use("none", monkeypatch)


@linux
def test_a_back_end_that_does_not_block_is_not_used(monkeypatch):
    from harness._sandbox.bubblewrap import Bubblewrap

    monkeypatch.setattr(Bubblewrap, "_argv", lambda *_: ["/usr/bin/env"])
    monkeypatch.setattr(keeper, "restrict", lambda ruleset: None)
    assert [backends._probed.__wrapped__(name) for name in ("bubblewrap", "landlock")] == [None] * 2


def test_a_mistyped_back_end_is_an_error(monkeypatch):
    monkeypatch.setenv("ACP_HARNESS_SANDBOX", "landlok")
    with pytest.raises(ValueError, match="did you mean 'landlock'"):
        _sandbox.backend(harness.Settings())


@pytest.mark.parametrize(
    "settings",
    [{}, {"permissions": "edit"}, {"permissions": "allow-all", "sandbox": Sandbox()}],
)
async def test_with_none_a_command_is_refused_with_the_way_out(none, tmp_path, settings):
    async with harness.open_client(ScriptedAgent().command(tmp_path), **settings) as client:
        with pytest.raises(harness.AgentUnavailable, match=r"install bubblewrap.*sandbox=False"):
            await say(client, "go")


@pytest.mark.parametrize(
    "settings", [{"sandbox": False}, {"permissions": "allow-all"}, {"agent_workspace": "/srv"}]
)
async def test_with_none_what_is_unconfined_anyway_runs(none, tmp_path, settings):
    async with harness.open_client(ScriptedAgent().command(tmp_path), **settings) as client:
        assert await say(client, "go") == "go"


async def test_with_none_a_runtime_runs_on_its_own_settings_but_not_any_command(none, lab):
    assert await lab.sh("echo ran", permissions="edit", sandbox=Sandbox(read=["/srv"])) == "ran"
    for settings in ({"permissions": "run"}, {"sandbox": True}):
        with pytest.raises(harness.AgentUnavailable, match="needs a sandbox"):
            await lab.sh("echo ran", **settings)
    async with harness.open_client(ScriptedAgent(), permissions="run") as client:
        assert await say(client, "in memory") == "in memory"


async def test_the_manuals_runtime_starts_a_wrapper_script(lab, backend, monkeypatch):
    [source] = [each.code for each in blocks(ROOT / "docs/agents.md") if "class Acme(" in each.code]
    exec(source, names := {"harness": harness})
    agent = ScriptedAgent(modes=["ask"]).command(lab.home / "agent")
    put(program := lab.home / "bin/acme", f"#!/bin/sh\nexec {shlex.join(agent)}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.defpath}")
    async with harness.open_client(names["Acme"](), workspace=lab.work) as client:
        assert await say(client, "go") == "go"


async def test_the_commands_and_files_that_we_handle_are_confined(lab, backend):
    class Delegating(ScriptedAgent):
        def client_capabilities(self, settings):
            return {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}

    secret = put(lab.outside / "a", "MARK")
    agent = Delegating(Call("fs/read_text_file", {"path": str(secret)}))
    agent.on("write", Call("fs/write_text_file", {"path": str(secret), "content": ""}))
    settings = lab.settings(permissions="allow-all", sandbox=True)
    async with harness.open_client(agent, settings) as client:
        for prompt in ("read", "write"):
            assert "sandbox keeps" in json.loads(await say(client, prompt))["message"]
    terminal = Terminal(settings, harness.Command(["cp", secret, "b"], lab.env, lab.work), None)
    await terminal.run()
    assert (await terminal.wait(), secret.read_text()) == ({"exitCode": 1}, "MARK")
    assert list(lab.work.iterdir()) == []


async def test_a_command_that_we_run_in_a_read_only_workspace_sees_no_secret(lab, backend):
    put(lab.work / ".env", "PASSWORD=MARK"), put(lab.work / "a", "MARK")
    command = harness.Command(["grep", "-rs", "MARK"], lab.env, lab.work)
    await (terminal := Terminal(lab.settings(), command, None)).run()
    assert terminal.output()["output"] == "a:MARK\n"


async def test_a_link_made_after_a_path_was_judged_is_not_followed(lab, backend_or_none):
    secret, settings = put(lab.outside / "a"), lab.settings(permissions="edit")
    (lab.work / "folder").symlink_to(lab.outside)
    (lab.work / "file").symlink_to(secret)
    for path in (f"{lab.work}/folder/a", f"{lab.work}/file"):
        with pytest.raises((OSError, RequestError)):
            await files.read(settings, path, None, None)
        with pytest.raises((OSError, RequestError)):
            await files.write(settings, path, "")
    assert secret.read_text() == "text"


async def test_a_state_folder_that_is_the_workspace_is_refused(lab, backend):
    with pytest.raises(harness.AgentUnavailable, match="give state_dir a folder of its own"):
        await lab.sh("true", state_dir=lab.work)


def test_a_seatbelt_profile_puts_inner_rules_last_and_quotes_paths():
    reach = Reach()
    reach.grant('/w"ork/state/mine', Access.WRITE)
    reach.limit('/w"ork/state', Access.NONE)
    reach.grant('/w"ork', Access.WRITE)
    reach.grant('/w"ork/redundant', Access.READ)
    reach.grant("/data\\", Access.READ)
    text = seatbelt.profile(reach)
    assert text.index("(deny file-read* file-write*)\n") < text.index("/data")
    assert text.splitlines()[-7:] == [
        r'(allow file-read* (subpath "/data\\"))',
        r'(deny file-write* (subpath "/data\\"))',
        r'(allow file-read* file-write* (subpath "/w\"ork"))',
        r'(deny file-read* file-write* (subpath "/w\"ork/state"))',
        r'(allow file-read* file-write* (subpath "/w\"ork/state/mine"))',
        r'(deny file-write-unlink (literal "/"))',
        r'(deny file-write-unlink (literal "/w\"ork"))',
    ]


@linux
@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run without root")
def test_all_of_it_holds_for_a_user_who_is_not_root(monkeypatch):
    use("bubblewrap", monkeypatch)
    tests = ["tests/sandbox/test_reach.py", "tests/transport/test_child.py"]
    chosen = "test_reach or nothing_is_left or status or to_save or one_session"
    argv = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-k", chosen, *tests]
    env = {"PATH": os.defpath, "CI": "true"}
    done = subprocess.run(unprivileged.command(*argv), cwd=ROOT, env=env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
