"""A bad argument is a ValueError at the call that took it, naming the cause."""

from datetime import timedelta

import pytest

import harness
from harness import Options, Pool, Provider, Settings, open_client
from harness.testing import ScriptedAgent


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Settings(workspace="/no/such"), "'/no/such' is not a folder"),
        (lambda: Settings(workspace=__file__), "is not a folder"),
        (lambda: Settings(timeout=0), "timeout must be above 0"),
        (lambda: Settings(timeout="soon"), "seconds, or a duration"),
        (lambda: Settings(cancel_grace=float("nan")), "cancel_grace"),
        (lambda: Settings(on_unsupported="skip"), "'fail', 'warn' or 'ignore'"),
        (lambda: Settings(permissions="readonly"), "'read-only'"),
        (lambda: Settings(trust_workspace="no"), "True or False"),
        (lambda: Settings(env={"A": 1}), r"env\['A'\] must be a string"),
        (lambda: Settings(env={"A=B": "c"}), "'=' in its name"),
        (lambda: Settings(model=""), "model must not be empty"),
        (lambda: Settings(mcp_servers=[{"name": "x"}]), "StdioServer"),
        (lambda: Provider(base_url="localhost:8000"), "http://"),
        (lambda: Provider(headers={"A": "b\r\nC: d"}), "not a valid HTTP header"),
        (lambda: Pool(max_processes=0), "max_processes"),
        (lambda: Pool(warm=5), "more than max_processes"),
        (lambda: Options(provider=Provider(id="x")), "provider must be a string"),
    ],
)
def test_bad_settings(make, named):
    with pytest.raises(ValueError, match=named):
        make()


@pytest.mark.parametrize(
    ("agent", "keywords", "named"),
    [
        ("opencod", {}, "unknown agent 'opencod'.*opencode"),
        ("my-agent --acp", {}, "as a list"),
        ([], {}, "list of the program"),
        (["x"], {"timeot": 1}, "did you mean 'timeout'"),
    ],
)
async def test_bad_clients(agent, keywords, named):
    with pytest.raises(ValueError, match=named):
        async with open_client(agent, **keywords):
            pass


async def test_bad_prompts():
    agent = ScriptedAgent()
    async with open_client(agent) as client:
        prompt = client.prompt("x")
        for name in ("", "-a", "a b", "a\n", "é", "a" * 129, "../a", None):
            with pytest.raises(ValueError, match="bad session name"):
                prompt.session(name)
        for attempt, named in [
            (lambda: prompt.user(b"x"), "must be a string"),
            (lambda: prompt.user("a\udc80"), "surrogate at index 1"),
            (lambda: prompt.principal(""), "principal must not be empty"),
            (lambda: prompt.wait_if_busy(-1), "0 or more"),
            (lambda: prompt.options(modell="x"), "did you mean 'model'"),
            (lambda: prompt.options(workspace="/"), "unknown option 'workspace'"),
        ]:
            with pytest.raises(ValueError, match=named):
                attempt()
        for empty in (client.prompt(), client.prompt(" \n")):
            with pytest.raises(ValueError, match="prompt is empty"):
                await empty.call()
        assert agent.starts == 0
        await prompt.session("a" * 128).options(timeout=timedelta(minutes=1)).call()


async def test_a_missing_agent_names_its_install_command(tmp_path):
    async with open_client(
        "opencode", env={"PATH": str(tmp_path), "HOME": str(tmp_path)}
    ) as client:
        with pytest.raises(harness.AgentUnavailable, match="npm install -g opencode-ai"):
            await client.prompt("x").call()


def test_secrets_stay_out_of_reprs():
    provider = Provider(base_url="http://u:secret@h/", api_key="secret", headers={"A": "secret"})
    server = harness.StdioServer("s", ["x", "--token=secret"], {"A": "secret"})
    assert "secret" not in repr(
        Settings(provider=provider, env={"A": "secret"}, mcp_servers=[server])
    )
