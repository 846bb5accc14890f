import re

import trio

from harness import AGENTS as NAMED
from harness import Operation, Turn
from harness._cli import demo, main
from harness.testing import Exit, Fail, Reply, ScriptedAgent, ScriptedModel


def findings(stdout):
    return {line[:14].strip(): line[14:] for line in stdout.splitlines()[1:]}


def test_doctor_describes_a_working_agent_and_leaves_no_conversation(shell, backend):
    shell.env["ACP_HARNESS_SANDBOX"] = backend
    shell.use(ScriptedAgent(operations=[Operation.LIST, Operation.DELETE]))
    status, stdout, _ = shell("doctor", "--model", "large")
    assert status == 0
    assert findings(stdout) == {
        "sandbox": f"{backend}; the network is not confined",
        "installed": "yes: scripted 1",
        "starts": "yes: ACP version 1",
        "sessions": "list, delete",
        "models": "large (current), small",
        "modes": "work (current), plan",
        "signed in": "yes",
    }
    assert shell("sessions", "list", "--all") == (0, "", "")


def test_doctor_finds_a_login_that_fails_only_on_a_prompt(shell):
    shell.use(ScriptedAgent(Fail("log in first", code=-32000)))
    status, stdout, _ = shell("doctor")
    assert status == 1
    assert re.match("no: .*log in first", findings(stdout)["signed in"])
    assert shell("sessions", "list", "--all") == (0, "", "")
    status, stdout, _ = shell("doctor", "--no-prompt")
    assert (status, findings(stdout)["signed in"]) == (0, "unknown without a prompt")


def test_doctor_reports_an_agent_that_does_not_start(shell):
    shell.use(ScriptedAgent().before("initialize", Exit(3)))
    status, stdout, _ = shell("doctor")
    assert status == 1
    assert findings(stdout)["starts"].startswith("no: ")


def test_doctor_says_how_to_install_each_agent(shell):
    shell.env["PATH"] = str(shell.home)
    status, stdout, _ = shell("doctor")
    reports = {report.partition(":")[0]: findings(report) for report in stdout.split("\n\n")}
    assert (status, list(reports)) == (1, list(NAMED))
    for report in reports.values():
        assert re.match("no: .*install", report["installed"])


def test_the_demo(shell):
    shell.env["PATH"] = str(shell.home)
    status, stdout, stderr = shell("demo")
    assert (status, stdout.count("   ok: "), stderr) == (0, 6, "")
    assert "after the cancel" not in stdout


def test_the_demo_fails_if_a_step_does(monkeypatch, capsys):
    monkeypatch.setattr("logging.lastResort", None)  # Which `main` replaces.
    monkeypatch.setattr(demo, "_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(Turn, "cancel", lambda turn: turn._turn.scope.cancel())
    assert main(["demo"]) == 1
    assert "Expected: TurnCancelled" in capsys.readouterr().err


def test_the_demo_on_a_real_agent(shell, install):
    options = ["--agent", install.runtime, "--executable", str(install.executable)]
    status, stdout, stderr = shell("demo", *options)
    assert (status, stdout.count("   ok: "), stderr) == (0, 6, "")
    assert list(shell.home.iterdir()) == []


async def test_a_real_agent_continues_a_session_across_runs(shell, install):
    model = ScriptedModel(default=Reply("noted"))
    async with model.serving():
        shell.use_real(install, model)
        for prompt in ("marmalade", "and then"):
            result = await trio.to_thread.run_sync(shell, "run", prompt, "--session", "a")
            assert result[:2] == (0, "noted\n"), result
        assert "marmalade" in model.requests[-1].text
        status, stdout, _ = await trio.to_thread.run_sync(shell, "doctor")
        assert (status, findings(stdout)["signed in"]) == (0, "yes"), stdout
