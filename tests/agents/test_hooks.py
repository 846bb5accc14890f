"""What a `Runtime` can ask of the engine."""

import pytest
import trio

import harness
from harness.testing import Fail, Recall, SayOptions, ScriptedAgent


class Guarded(ScriptedAgent):
    def modes(self, settings):
        return ["ask", "chat"]


async def say(client, **options):
    return (await client.prompt("go").session("a").options(**options).call()).content


async def test_no_prompt_goes_out_in_an_unsafe_mode():
    agent = Guarded(SayOptions(), modes=["yolo", "chat", "ask"])
    async with harness.open_client(agent) as client:
        said = [await say(client), await say(client, mode="chat"), await say(client)]
        assert said == ["small ask", "small chat", "small ask"]
        with pytest.raises(harness.UnsupportedOption, match="would not hold") as refusal:
            await say(client, mode="yolo")
        assert refusal.value.offered == ("chat", "ask")
    async with harness.open_client(agent, mode="yolo", on_unsupported="ignore") as client:
        assert await say(client) == "small ask"
        assert (await client.open_session("a")).configuration.unsupported == ("mode",)


async def test_an_agent_that_refuses_the_safe_mode_gets_no_prompt():
    agent = Guarded(modes=["yolo", "ask"])
    for method in ("session/set_config_option", "session/set_mode"):
        agent.before(method, Fail("no"))
    async with harness.open_client(agent, on_unsupported="ignore") as client:
        with pytest.raises(harness.AgentError):
            await say(client)
    assert agent.params("session/prompt") == []


async def test_the_mechanism_is_what_was_used():
    async with harness.open_client(ScriptedAgent(), model="small", mode="plan") as client:
        resolutions = (await client.open_session("a")).configuration.resolutions
    assert resolutions["model"].mechanism == "launch"
    assert resolutions["mode"].mechanism == "session/set_config_option"


async def test_models_that_name_their_provider():
    agent = ScriptedAgent(SayOptions(), models=["a/one", "a/two", "b/three", "b/two"])
    agent.models_name_their_provider = True
    async with harness.open_client(agent) as client:
        assert await say(client, provider="b") == "b/three work"
        assert await say(client, provider="b", model="two") == "b/two work"
        assert await say(client) == "a/one work"
        with pytest.raises(harness.UnsupportedOption, match=r"it offers a, b$"):
            await say(client, provider="c")


@pytest.mark.parametrize(("most", "expected"), [(4, "small large"), (1, "small large small")])
async def test_a_model_that_needs_its_own_process(most, expected):
    launched = []

    class Fixed(ScriptedAgent):
        def needs_relaunch_for_model(self, settings):
            return True

        def connect(self, settings):
            launched.append(settings.model)
            return super().connect(settings)

    pool = harness.Pool(max_processes=most, warm=1)
    async with harness.open_client(Fixed(Recall()), model="small", pool=pool) as client:
        said = [await say(client, model=model) for model in (None, "large", "large", "small")]
    assert said[-1] == "go | go | go"
    assert launched == expected.split()


async def test_a_transient_refusal_does_not_lose_the_conversation(autojump_clock):
    class Locking(ScriptedAgent):
        def is_transient(self, error):
            return "locked" in str(error)

    agent = Locking(Recall())
    async with harness.open_client(agent) as client:
        await say(client)
        agent.before("session/resume", Fail("locked")).kill()
        await trio.sleep(1)
        with pytest.raises(harness.AgentError, match="locked"):
            await say(client)
        assert len(agent.params("session/resume")) > 1
        agent.before("session/resume")
        assert await say(client) == "go"


async def test_a_system_prompt_is_never_dropped(monkeypatch):
    agent = ScriptedAgent()
    async with harness.open_client(agent, system_prompt="Be terse.") as client:
        await say(client)
    assert agent.params("session/new")[0]["systemPrompt"]["content"][0]["text"] == "Be terse."

    monkeypatch.setattr("harness._acp.messages.Capabilities.offers", lambda *_: False)
    agent = ScriptedAgent()
    async with harness.open_client(agent, system_prompt="Be terse.") as client:
        with pytest.raises(harness.UnsupportedOperation, match="system_prompt"):
            await say(client)
    assert agent.params("session/new") == []


async def test_commands_that_share_a_program_do_not_share_names(tmp_path):
    one, other = (ScriptedAgent().command(tmp_path / name) for name in ("one", "other"))
    async with harness.open_client(one, state_dir=tmp_path / "state") as client:
        await say(client)
    for command, names in [(one, ["a"]), (other, [])]:
        async with harness.open_client(command, state_dir=tmp_path / "state") as client:
            assert list(await client.sessions.names()) == names
