"""The plugin and the strategies, as their users meet them."""

import json
import subprocess
import sys

import hypothesis
import pytest
import trio
import trio.testing

import harness
import harness.blocking
from harness import testing
from harness.testing import Ask, Say, ScriptedAgent, Sleep, strategies

from ..conftest import need
from ..docs import example
from ..installs import AGENTS

WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["hypercorn", "hypothesis", "pytest_trio"]))
import pytest
sys.exit(pytest.main(["-q", "-Werror", "-p", "harness.testing._plugin"]))
"""


def run_pytest(folder, code, *arguments, env=None):
    (folder / "pytest.ini").write_text("[pytest]\n" + "trio_mode = true\n" * (not arguments))
    (folder / "test_it.py").write_text(code)
    argv = [sys.executable, *(arguments or ["-m", "pytest", "-q"])]
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_manuals_tests_pass(tmp_path):
    code = example("first-test") + example("misbehaving") + example("model-test")
    assert "3 passed, 1 deselected" in run_pytest(
        tmp_path, code, "-m", "pytest", "-otrio_mode=true", "-k", "not real"
    )


@pytest.mark.agents
def test_the_manuals_test_of_a_real_agent_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(need(AGENTS["opencode-2"]).executable.parent), prepend=":")
    assert "1 passed" in run_pytest(tmp_path, "import harness\n" + example("model-test"))


def test_the_plugin_needs_no_extra(tmp_path):
    code = """
import sys
def test_nothing_else_is_loaded():
    loaded = {name for name in sys.modules if name.startswith("harness.testing.")}
    assert loaded == {"harness.testing._plugin", "harness.testing._steps"}

def test_the_model_names_the_extra(request):
    import pytest
    with pytest.raises(ImportError, match="needs hypercorn.*: pip install"):
        request.getfixturevalue("scripted_model")

def test_blocking(scripted_agent):
    import harness.blocking
    with harness.blocking.open_client(scripted_agent) as client:
        assert client.prompt("hi").call().content == "hi"
"""
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "3 passed" in run_pytest(tmp_path, code, "-c", WITHOUT_THE_EXTRA, env=env)


def test_a_plain_test_gets_a_model_that_is_serving(real_agent_settings, scripted_model):
    import httpx

    provider = real_agent_settings.provider
    headers = {"Authorization": f"Bearer {provider.api_key}"}
    answer = httpx.get(f"{provider.base_url}/models", headers=headers, trust_env=False)
    assert real_agent_settings.model in answer.text
    assert provider.base_url == scripted_model.base_url


@pytest.mark.parametrize("steps", [["text"], [[Say("a")]], [Ask("rm", allowed=Say("a"))]])
def test_what_is_not_a_step_is_refused_at_once(steps):
    with pytest.raises(ValueError, match="such as"):
        ScriptedAgent().on("go", *steps)


async def test_a_flood_waits_for_its_reader_and_still_hears_a_cancel(autojump_clock):
    async def send(**message):
        await stream.send_all(json.dumps(message).encode() + b"\n")

    agent = ScriptedAgent(Say("x" * 10_000, repeat=10_000))
    async with agent.connect(harness.Settings()) as stream:
        await send(id=1, method="session/new", params={})
        session = {"sessionId": json.loads(await stream.receive_some())["result"]["sessionId"]}
        await send(id=2, method="session/prompt", params=session | {"prompt": []})
        await trio.sleep(1)
        await send(method="session/cancel", params=session)
        await trio.sleep(1)
        unread = await stream.receive_some()
    assert len(unread) < 2**20
    assert json.loads(unread.splitlines()[-1])["result"] == {"stopReason": "cancelled"}


def test_an_agents_repr_rebuilds_it():
    agent = ScriptedAgent(Say("a"), models=["m"]).on("go", Ask("rm")).before("initialize", Say("b"))
    names = {name: getattr(testing, name) for name in ("ScriptedAgent", "Say", "Ask")}
    assert eval(repr(agent), names)._script == agent._script


@pytest.mark.parametrize(
    "ending",
    [
        harness.Completed,
        harness.TurnTimeout,
        harness.AgentError,
        harness.ConnectionLost,
        harness.AgentUnavailable,
    ],
)
def test_the_strategies_reach_each_ending(ending):
    async def ends_so(agent):
        async with harness.open_client(agent) as client, client.prompt("go").stream() as turn:
            last = [event async for event in turn][-1]
        return isinstance(getattr(last, "cause", last), ending)

    def check(agent):
        return trio.run(ends_so, agent, clock=trio.testing.MockClock(autojump_threshold=0))

    settings = hypothesis.settings(max_examples=5000, phases=[hypothesis.Phase.generate])
    assert check(hypothesis.find(strategies.agents(), check, settings=settings))


@pytest.mark.parametrize("from_another_loop", [False, True])
def test_kill_works_from_any_thread(from_another_loop):
    async def kill():
        agent.kill()

    agent = ScriptedAgent().on("hang", Say("so far"), Sleep())
    with harness.blocking.open_client(agent) as client:
        with client.prompt("hang").stream() as turn:
            next(iter(turn))
            trio.run(kill) if from_another_loop else agent.kill()
            assert agent.running == 0
            assert isinstance(list(turn)[-1].cause, harness.ConnectionLost)
        assert client.prompt("next").call().content == "next"
    agent.kill()
