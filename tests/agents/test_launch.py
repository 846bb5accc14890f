"""What the named runtimes share: versions and logins. No real agent runs."""

import pytest

import harness
from harness._agents.versions import numbers
from harness._host.environment import command_environment
from harness.testing import scratch_env

from ..installs import AGENTS
from .subjects import put


@pytest.fixture
def settings(tmp_path):
    def make(env={}, **more):  # noqa: B006
        env = scratch_env(tmp_path / "home") | env
        return harness.Settings(workspace=tmp_path, env=env, executable="/bin/true", **more)

    return make


@pytest.mark.parametrize("install", AGENTS.values(), ids=list(AGENTS))
def test_an_old_version_is_refused_with_the_upgrade_command(install, settings):
    runtime = harness.runtime_for(install.runtime)
    package, _, pinned = install.package.rpartition("@")
    releases = runtime.releases(pinned)
    assert (releases.package, releases.tested) == (package, pinned)
    runtime.before_open(settings(), releases.least)
    major, minor, *_ = numbers(releases.least)
    with pytest.raises(harness.AgentUnavailable, match=f"`npm install -g {package}@latest`"):
        runtime.before_open(settings(), f"{major}.{minor - 1}.999")


@pytest.mark.parametrize("install", AGENTS.values(), ids=list(AGENTS))
async def test_a_newer_version_gets_a_notice(install, settings):
    class Session:
        async def request(self, method, params):
            return {}

    runtime, pinned = harness.runtime_for(install.runtime), install.package.rpartition("@")[2]
    for version, count in [(pinned, 0), (f"{pinned}0-beta", int(pinned[-2:] != ".0")), ("99.0", 1)]:
        heard, session = [], Session()
        session.version = version
        await runtime.adapter(settings(), heard.append).set_up(session, {"mcpServers": []})
        assert [version in each["title"] for each in heard] == [True] * count


@pytest.mark.parametrize(
    ("agent", "shell", "more"),
    [
        ("claude", {"CLAUDE_CODE_USE_BEDROCK": "1"}, {}),
        ("goose", {"GOOSE_PROVIDER": "aws_bedrock"}, {}),
        ("opencode", {}, {"model": "amazon-bedrock/large"}),
    ],
)
async def test_a_clouds_login_is_only_for_an_agent_that_uses_it(
    agent, shell, more, settings, monkeypatch, tmp_path
):
    async def launch(**more):
        async with harness.runtime_for(agent).connect(settings(**more)) as command:
            return command.env, {*command.needs.read, *command.needs.write}

    put(tmp_path / "home/.aws/config", "")
    aws = {"AWS_SECRET_ACCESS_KEY": "fake", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    aws["AWS_CONFIG_FILE"] = str(tmp_path / "aws")
    files = {tmp_path / "aws", tmp_path / "home/.aws"}
    for name, value in (aws | {"GOOGLE_APPLICATION_CREDENTIALS": "/fake"}).items():
        monkeypatch.setenv(name, value)
    env, needs = await launch()
    assert not aws.keys() & env
    assert not files & needs

    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    env, needs = await launch(**more)
    assert (aws | shell).items() <= env.items()
    assert files <= needs
    assert "GOOGLE_APPLICATION_CREDENTIALS" not in env

    env, needs = await launch(provider=harness.Provider(id="anthropic", api_key="ours"))
    assert not {*aws, "CLAUDE_CODE_USE_BEDROCK"} & env.keys()
    assert not files & needs


def test_our_commands_get_no_key_of_a_provider(settings):
    env = command_environment(settings({"OPENAI_API_KEY": "a", "STRIPE_API_KEY": "b"}))
    assert [name for name in env if "API_KEY" in name] == ["STRIPE_API_KEY"]
