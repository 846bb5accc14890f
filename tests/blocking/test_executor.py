import json

import pytest

import harness
from harness import Options, blocking
from harness.blocking._goose_lines import GooseLines
from harness.testing import Fail, Recall, Say, SayOptions, ScriptedAgent, Sleep, Stop, Think, Tool

from .test_client import PATIENCE, until


@pytest.fixture
def agent():
    return (
        ScriptedAgent()
        .on("hang", Say("so far"), Sleep())
        .on("recall", Recall())
        .on("options", SayOptions())
        .on("fail", Say("half"), Fail("out of credit"))
    )


@pytest.fixture
def executor(agent):
    with blocking.open_client(agent) as client:
        yield blocking.Executor(client)


def message(role, **item):
    return {"type": "message", "message": {"role": role, "content": [item]}}


def request(id, name, arguments):
    call = {"status": "success", "value": {"name": name, "arguments": arguments}}
    return message("assistant", type="toolRequest", id=id, toolCall=call)


def notification(text):
    return {"type": "notification", "extension_id": "scripted", "data": {"message": text}}


def test_every_method_takes_options(executor):
    options = Options(model="large")
    assert executor.execute("options", options) == "large work"
    assert executor.execute_async("options", options).result(PATIENCE) == "large work"
    assert list(executor.execute_streaming("options", options)) == ["large work"]
    arguments = ("a", "options", False, options)
    assert executor.execute_in_session(*arguments) == "large work"
    assert list(executor.execute_in_session_streaming(*arguments)) == ["large work"]
    assert "large work" in next(executor.execute_in_session_streaming_json(*arguments))


def test_a_known_name_continues_whatever_resume_says(executor):
    executor.execute_in_session("a", "one", True)
    list(executor.execute_in_session_streaming("a", "two", False))
    list(executor.execute_in_session_streaming_json("a", "three", False))
    assert executor.execute_in_session("a", "recall", False) == "one | two | three"
    assert executor.execute("recall") == ""


def test_json_lines(executor, agent):
    usage = {"inputTokens": 3, "outputTokens": 4, "totalTokens": 7}
    tools = [Tool("shell", input={"command": "ls"}), Tool("read", status="failed")]
    agent.on("work", Think("hm"), *tools, Say("a\nb\u2028"), Stop(usage=usage))
    raw = list(executor.execute_in_session_streaming_json("a", "work"))
    assert len("\n".join(raw).splitlines()) == len(raw)
    lines = list(map(json.loads, raw))
    first, second = (lines[n]["message"]["content"][0]["id"] for n in (1, 3))
    assert lines == [
        notification("hm"),
        request(first, "shell", {"command": "ls"}),
        message("user", type="toolResponse", id=first, is_error=False),
        request(second, "read", {}),
        message("user", type="toolResponse", id=second, is_error=True),
        message("assistant", type="text", text="a\nb\u2028"),
        {"type": "complete", "total_tokens": 7},
    ]


def test_a_failure_is_raised_except_as_json(executor):
    assert list(map(json.loads, executor.execute_in_session_streaming_json("a", "fail"))) == [
        message("assistant", type="text", text="half"),
        notification("out of credit"),
        {"type": "complete", "total_tokens": 0},
    ]
    with pytest.raises(harness.AgentError):
        list(executor.execute_streaming("fail"))
    assert isinstance(executor.execute_async("fail").exception(PATIENCE), harness.AgentError)


def test_a_request_line_waits_for_its_arguments():
    render = GooseLines("scripted").render
    events = [
        harness.ToolCallStarted("1", "Running", name="bash", input={}),
        harness.ToolCallStarted("2", "Never runs"),
        harness.ToolCallUpdated("1", "pending", input={"command": "ls"}),
        harness.ToolCallUpdated("1", "completed"),
        harness.ToolCallUpdated("1", "completed", output="again"),
        harness.Completed("end_turn"),
    ]
    assert [json.loads(line) for event in events for line in render(event)] == [
        request("1", "bash", {"command": "ls"}),
        message("user", type="toolResponse", id="1", is_error=False),
        request("2", "Never runs", {}),
        {"type": "complete", "total_tokens": 0},
    ]


@pytest.mark.parametrize("how", ["close", "drop", "future"])
def test_giving_up_ends_the_turn(executor, agent, how):
    held = executor.execute_async("hang") if how == "future" else executor.execute_streaming("hang")
    until(lambda: agent.params("session/prompt"))
    if how == "drop":
        del held
    else:
        held.close() if how == "close" else held.cancel()
    until(lambda: agent.params("session/cancel"))


def test_bad_arguments_are_refused_in_the_call(executor):
    for method in (executor.execute, executor.execute_streaming, executor.execute_async):
        with pytest.raises(ValueError, match="empty"):
            method(" ")
    with pytest.raises(ValueError, match="bad session name"):
        executor.execute_in_session_streaming_json("../a", "hi")


def test_availability_and_version(executor, tmp_path):
    assert (executor.is_available(), executor.get_version()) == (True, "1")
    with blocking.open_client([tmp_path / "missing"]) as client:
        missing = blocking.Executor(client)
        assert (missing.is_available(), missing.get_version()) == (False, None)
    assert (missing.is_available(), missing.get_version()) == (False, None)


@pytest.mark.parametrize("method", ["", "_streaming", "_streaming_json"])
def test_options_in_the_place_of_resume_are_refused(method):
    agent = ScriptedAgent()
    with harness.blocking.open_client(agent) as client:
        execute = getattr(harness.blocking.Executor(client), f"execute_in_session{method}")
        with pytest.raises(ValueError, match="resume must be True or False, not Options"):
            execute("chat", "Tidy up", harness.Options(mode="plan"))
    assert not agent.received
