import json
import math
import signal

import psutil
import pytest

from harness.testing import (
    Ask,
    Echo,
    Exit,
    Fail,
    Recall,
    Say,
    SayOptions,
    ScriptedAgent,
    Sleep,
    Stop,
    Think,
    Tool,
    Update,
)

from .conftest import PATIENCE, wait_for

ESCAPES = "a\x1b]0;title\x07\x9b2J\u202eb"


def lines(stdout):
    return [json.loads(line) for line in stdout.splitlines()]


def test_piped_output_is_the_answer_alone(shell):
    notice = Update({"sessionUpdate": "notice", "severity": "warning", "title": "low disk"})
    shell.use(ScriptedAgent(Think("hm"), Tool("ls"), notice, Say("naïve\r\n"), Echo()))
    status, stdout, stderr = shell("run", "two", "words")
    assert (status, stdout) == (0, "naïve\r\ntwo words\n")
    assert "low disk" in stderr
    assert list(shell.home.iterdir()) == []


@pytest.mark.parametrize("saved", [b"one\ntw\xc3\xb6\n", b"\xef\xbb\xbfone\r\ntw\xc3\xb6\r\n"])
def test_the_prompt_comes_from_stdin(shell, saved):
    shell.use(ScriptedAgent())
    assert shell("run", stdin=saved) == (0, "one\ntwö\n", "")


def test_a_dash_adds_stdin_to_the_prompt(shell):
    shell.use(ScriptedAgent())
    assert shell("run", "Review this", "-", stdin=b"a diff") == (0, "Review this\na diff\n", "")


@pytest.mark.parametrize(
    ("words", "stdin", "cause"),
    [
        ([], b" \n", "the prompt is empty"),
        ([], "hi".encode("utf-16"), "not UTF-8"),
        ([], "hi".encode("utf-16-le"), "NUL bytes"),
        (["hi", "--timeout", "soon"], b"", "--timeout must be seconds"),
        (["hi", "--session", "../x"], b"", "bad session name"),
        (["hi", "--session", ""], b"", "bad session name"),
        (["hi", "--workspace", "nowhere"], b"", "is not a folder"),
        (["hi", "--config", "absent.toml"], b"", "absent.toml cannot be read"),
    ],
)
def test_bad_input_is_a_usage_error(shell, words, stdin, cause):
    shell.use(ScriptedAgent())
    status, stdout, stderr = shell("run", *words, stdin=stdin)
    assert (status, stdout) == (2, "")
    assert cause in stderr


@pytest.mark.parametrize(
    ("words", "expected", "cause"),
    [
        ([], 2, "name an agent"),
        (["--agent", "opencod"], 2, "did you mean 'opencode'"),
        (["--command", "a 'b"], 2, "--command: No closing quotation"),
        (["--command", "no-such-program"], 1, "no-such-program"),
        (["--agent", "opencode", "--executable", "./absent"], 1, "npm install"),
    ],
)
def test_a_missing_agent_is_explained(shell, words, expected, cause):
    status, _, stderr = shell("run", "hi", *words)
    assert status == expected
    assert cause in stderr


@pytest.mark.parametrize(
    ("last", "expected", "cause"),
    [
        (Fail(ESCAPES), 1, r"a\x1b]0;title\x07\x9b2J\u202eb"),
        (Exit(7), 1, "7"),
        (Stop("max_tokens"), 1, "stopped early: max_tokens"),
        (Ask("rm -r build"), 5, "permission refused: rm -r build"),
    ],
)
def test_a_turn_that_goes_wrong_keeps_its_text(shell, last, expected, cause):
    shell.use(ScriptedAgent(Say("so far"), last))
    status, stdout, stderr = shell("run", "go")
    assert (status, stdout) == (expected, "so far\n")
    assert cause in stderr


def test_a_timeout(shell):
    shell.use(ScriptedAgent(Sleep()))
    assert shell("run", "go", "--timeout", "300ms")[0] == 3


def test_options_reach_the_agent(shell):
    shell.use(ScriptedAgent(Ask("make", allowed=[SayOptions()])))
    options = ["--model", "large", "--mode", "plan", "--permissions", "allow-all"]
    assert shell("run", "go", *options) == (0, "large plan\n", "")
    status, _, stderr = shell("run", "go", "--model", "huge")
    assert status == 1
    assert "small, large" in stderr


def test_json_is_one_event_a_line(shell):
    image = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
    plan = [{"content": "look", "status": "pending", "priority": "high"}]
    shell.use(
        ScriptedAgent(
            Say(ESCAPES + "\u2028\n"),
            Tool("ls", input={"path": "."}),
            Update({"sessionUpdate": "plan", "entries": plan}),
            Update({"sessionUpdate": "agent_message_chunk", "content": image}),
        ).on("fail", Fail("no model"))
    )
    status, stdout, _ = shell("run", "go", "--format", "json")
    text, started, updated, planned, attached, end = lines(stdout)
    assert status == 0
    assert stdout.replace("\n", "").isprintable()
    assert text == {"type": "text", "text": ESCAPES + "\u2028\n"}
    assert (started["type"], started["input"]) == ("tool_call_started", {"path": "."})
    assert (updated["type"], updated["status"]) == ("tool_call_updated", "completed")
    assert planned == {"type": "plan_updated", "entries": plan}
    assert (attached["type"], attached["data"]) == ("attachment", "aGk=")
    assert end == {"type": "completed", "reason": "end_turn", "usage": None}

    status, stdout, _ = shell("run", "fail", "--format", "json")
    [failed] = lines(stdout)
    assert (status, failed["type"], failed["cause"]["type"]) == (1, "failed", "AgentError")
    assert "no model" in failed["cause"]["message"]


def test_goose_lines_end_in_complete_after_a_failure(shell):
    shell.use(ScriptedAgent(Say("hi"), Fail()))
    status, stdout, _ = shell("run", "go", "--format", "goose")
    assert status == 1
    assert [line["type"] for line in lines(stdout)] == ["message", "notification", "complete"]


NOT_UNDER_NOHUP = """
import signal, sys, harness._cli
signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.exit(harness._cli.main())
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_the_turn_on_the_agent(shell, number):
    sent = shell.overhear(ScriptedAgent(Say("working"), Sleep()))
    shell.argv[1:] = ["-P", "-c", NOT_UNDER_NOHUP]
    with shell.start("run", "go", "--format", "json") as process:
        assert b"working" in process.stdout.readline()
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        stdout, stderr = process.communicate(timeout=PATIENCE)
    assert (process.returncode, stderr) == (128 + number, b"")
    assert lines(stdout)[-1]["cause"]["type"] == "TurnCancelled"
    assert "session/cancel" in sent.read_text()
    wait_for(lambda: not any(child.is_running() for child in started))


def test_a_reader_that_stalls_holds_up_neither_the_timeout_nor_ctrl_c(shell):
    sent = shell.overhear(ScriptedAgent(Say("x" * 4_000_000), Sleep()))
    with shell.start("run", "go", "--timeout", "8") as process:
        wait_for(lambda: "session/cancel" in sent.read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130


def test_a_reader_that_leaves_ends_the_turn_quietly(shell):
    shell.use(ScriptedAgent(Say("line\n", repeat=math.inf, pause=0.01)))
    with shell.start("run", "go") as process:
        assert process.stdout.readline() == b"line\n"
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (141, b"")


def test_a_large_answer_arrives_whole(shell):
    shell.use(ScriptedAgent(Say("é" * 99 + "\n", repeat=30_000)))
    status, stdout, _ = shell("run", "go")
    assert (status, stdout.count("é" * 99 + "\n"), len(stdout)) == (0, 30_000, 3_000_000)


def test_sessions_continue_and_can_be_listed_closed_and_deleted(shell):
    shell.use(ScriptedAgent(Recall()))
    assert shell("run", "one", "--session", "a") == (0, "", "")
    assert shell("run", "two", "--session", "a") == (0, "one\n", "")
    assert shell("run", "three", "--session", "b") == (0, "", "")
    assert (shell.home / ".local/state/acp-harness/sessions.sqlite3").exists()
    ids = dict(line.split() for line in shell("sessions", "list")[1].splitlines())
    assert list(ids) == ["a", "b"]
    assert shell("sessions", "list", "--state-dir", "elsewhere") == (0, "", "")

    def stored():
        rows = lines(shell("sessions", "list", "--all", "--format", "json")[1])
        return {row["id"]: row["name"] for row in rows}

    assert shell("sessions", "close", "a") == (0, "", "")
    assert stored() == {ids["a"]: None, ids["b"]: "b"}
    assert shell("sessions", "delete", "b") == (0, "", "")
    assert shell("sessions", "delete", ids["a"]) == (0, "", "")
    assert stored() == {}
    for action in ("close", "delete"):
        status, _, stderr = shell("sessions", action, "a")
        assert status == 4
        assert "no session 'a'" in stderr


def test_a_lost_conversation_is_not_continued_silently(shell):
    shell.use(ScriptedAgent(operations=[]))
    assert shell("run", "one", "--session", "a")[0] == 0
    assert shell("run", "two", "--session", "a")[:2] == (4, "")


def test_a_config_is_never_picked_up_from_the_workspace(shell):
    command = ScriptedAgent(SayOptions()).command(shell.folder / "agent")
    text = f"command = {json.dumps(command)}\nmodel = 'large'\nmode = 'plan'\n"
    for place in (shell.workspace, shell.workspace / "acp-harness"):
        place.mkdir(exist_ok=True)
        (place / "harness.toml").write_text(text)
    shell.env["XDG_CONFIG_HOME"] = "."
    assert shell("run", "go")[0] == 2
    assert shell("run", "go", "--config", "harness.toml") == (0, "large plan\n", "")

    (shell.home / ".config").mkdir()
    (shell.workspace / "acp-harness").rename(shell.home / ".config/acp-harness")
    assert shell("run", "go", "--model", "small") == (0, "small plan\n", "")


def test_the_permissions_option_keeps_the_rules_of_the_file(shell):
    (shell.workspace / "rules.toml").write_text("permissions.deny = [{ command = 'git push' }]")
    asks = [Ask(line, input={"command": line}, allowed=[Say(line)]) for line in ("git push", "ls")]
    shell.use(ScriptedAgent(*asks))
    options = ["--config", "rules.toml", "--permissions", "allow-all"]
    assert shell("run", "go", *options)[:2] == (5, "ls\n")


def test_another_agent_does_not_get_the_executable_of_the_files_own(shell):
    (shell.workspace / "mine.toml").write_text("agent = 'opencode'\nexecutable = 'bin/opencode'")
    shell.use(ScriptedAgent())
    assert shell("run", "go", "--config", "mine.toml") == (0, "go\n", "")


def test_run_imports_only_what_it_needs(shell):
    shell.use(ScriptedAgent())
    shell.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = {line.split("|")[-1].strip() for line in shell("run", "go")[2].splitlines()}
    assert "harness._cli.views" in imported
    assert not imported & {"sqlite3", "readline", "harness.testing", "harness._cli.terminal"}
