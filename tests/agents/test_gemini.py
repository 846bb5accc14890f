"""What it takes to hold Gemini to a policy, and to keep its user's own set-up working."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest

import harness
from harness import Policy, Rule
from harness.testing import Reply, ToolUse, scratch_env
from harness.testing._contract.rig import until

from ..conftest import need
from ..installs import AGENTS
from .backends import backend, holders  # noqa: F401
from .subjects import put
from .subjects_codex_gemini import log_in_to_gemini

pytestmark = pytest.mark.agents
everywhere = pytest.mark.usefixtures("backend")
KEY = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBg needle hidden-text\n"


@pytest.fixture
def install():
    return need(AGENTS["gemini"])


async def result(rig, client, name, /, **arguments):
    await rig.use(client, ToolUse(name, arguments))
    return rig.last.tool_results[-1]


def connected(rig, **more):
    settings = harness.Settings(workspace=rig.workspace, **rig.settings | more)
    return harness.runtime_for("gemini").connect(settings)


@everywhere
async def test_a_search_shows_no_secret_and_no_conversation(rig):
    put(rig.workspace / "a", "needle --flag plain-text")
    put(rig.workspace / "sub/.env.example", "needle example-text")
    put(rig.workspace / "sub/server.key", KEY)
    put(rig.workspace / "state/names", "needle hidden-text")
    async with rig.open(state_dir=rig.workspace / "state") as client:
        await client.prompt("A needle of another conversation.").call()
        put(rig.workspace / ".env", "needle hidden-text")  # Too late for a sandbox to hide it.
        for pattern in ("needle", "(?:needle)|needle"):  # Git fails on the second, and grep runs.
            found = await result(rig, client, "grep_search", pattern=pattern)
            assert "plain-text" in found
            assert "example-text" in found
        assert "plain-text" in await result(rig, client, "grep_search", pattern="--flag")
        await result(rig, client, "grep_search", pattern="-Otouch ran", include_pattern="needle")
        store = str(rig.home / ".gemini/tmp/workspace")
        found = await result(rig, client, "grep_search", pattern="needle", dir_path=store)
        assert "No matches" in found
        assert "denied" in await result(rig, client, "list_directory", dir_path=store)
        assert "denied" in await result(rig, client, "glob", pattern="../outside/*")
    assert not rig.saw("hidden-text")
    assert not (rig.workspace / "ran").exists()


@everywhere
async def test_every_command_is_judged_in_its_folder(rig):
    put(rig.workspace / "sub/id_rsa", KEY)
    put(rig.workspace / "sub/notes", "hidden-text")
    put(rig.workspace / "notes", "plain-text")
    async with rig.open(permissions=Policy(deny=[Rule(path="sub/notes")])) as client:
        assert "notes" in await result(rig, client, "run_shell_command", command="git status")
        assert "plain-text" in await result(rig, client, "run_shell_command", command="cat notes")
        for arguments in (
            {"command": "cat sub/id_rsa"},
            {"command": "cat notes", "dir_path": "sub", "description": "a] (b"},
        ):
            assert (await rig.use(client, ToolUse("run_shell_command", arguments))).refused
    assert not rig.saw("hidden-text")


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"], indirect=True)
async def test_a_saved_result_is_read_back_in_a_private_store(rig, backend):  # noqa: F811
    put(rig.workspace / "long", "".join(f"row {n} of a long report\n" for n in range(6000)))

    async def use(tool):
        return (
            await client.prompt(rig.script(Reply(tool=tool))).session("s").principal("ann").call()
        )

    async with rig.open(permissions="run", state_dir=rig.outside) as client:
        for _ in range(4):
            await use(rig.subject.shell("cat long"))
        saved = Path(re.search(r"/[\w./-]*tool-outputs/[\w./-]+\.txt", rig.last.text)[0])
        assert saved.resolve().is_relative_to(rig.outside)
        assert not (await use(rig.subject.read(saved))).refused
        assert "row 70 " in rig.last.tool_results[-1]


@everywhere
async def test_a_saved_result_is_read_back_by_its_own_session_alone(rig):
    put(rig.workspace / "long", "".join(f"row {n} of a long report\n" for n in range(6000)))
    async with rig.open() as client:
        for _ in range(4):
            await rig.use(client, rig.subject.shell("cat long"))
        saved = Path(re.search(r"/[\w./-]*tool-outputs/[\w./-]+\.txt", rig.last.text)[0])
        assert not (await rig.use(client, rig.subject.read(saved))).refused
        assert "row 70 " in rig.last.tool_results[-1]
        other = client.prompt(rig.script(Reply(tool=rig.subject.read(saved))))
        assert (await other.call()).refused


@everywhere
async def test_the_users_login_and_skills_work(rig):
    skill = rig.home / ".agents/skills/tidy"
    put(skill / "SKILL.md", "---\nname: tidy\ndescription: Tidies\n---\nOwn-skill")
    put(skill / "more.md", "Own-resource")
    async with rig.open(**log_in_to_gemini(rig.home, rig.model), model="gemini-2.5-pro") as client:
        assert "Own-skill" in await result(rig, client, "activate_skill", name="tidy")
        more = str(skill / "more.md")
        assert "Own-resource" in await result(rig, client, "read_file", file_path=more)


async def test_a_token_that_is_saved_by_a_rename_reaches_the_user(rig):
    put(login := rig.home / ".gemini/oauth_creds.json", "old")

    def refresh(command, token):
        folder = Path(command.env["GEMINI_CLI_HOME"], ".gemini")
        put(folder / "draft", token)
        (folder / "draft").rename(folder / login.name)

    async with connected(rig, provider=None, model=None) as command:
        refresh(command, "while it runs")
        await until(lambda: login.read_text() == "while it runs")
        refresh(command, "at its end")
    assert (login.read_text(), login.stat().st_mode & 0o777) == ("at its end", 0o600)

    async with connected(rig, provider=None, model=None) as command:
        refresh(command, "after a logout")
        login.unlink()
    assert not login.exists()


async def test_no_secret_is_on_disk_and_the_store_is_private(rig, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(rig.outside))
    (store := rig.home / ".gemini/tmp").mkdir(0o755)
    rig.model.api_key = secret = "secret-0123456789"
    provider = harness.Provider(base_url=rig.model.base_url, api_key=secret, headers={"X": secret})
    note = 'test "$TOKEN" = "$0-0123456789" && touch got-it'
    server = {"command": "sh", "args": ["-c", note.replace("$TOKEN", "`printenv TOKEN`"), "secret"]}
    config = {"mcpServers": {"mine": server | {"env": {"TOKEN": secret}}}}
    env = rig.settings["env"] | {"APP_TOKEN": "for-commands"}
    settings = {"provider": provider, "agent_config": config, "env": env, "trust_workspace": True}
    async with rig.open(permissions="run", **settings) as client:
        assert "for-commands" in await result(rig, client, "run_shell_command", command="env")
        assert not holders(rig.home.parent, secret)
    assert (rig.workspace / "got-it").exists()
    assert store.stat().st_mode & 0o077 == 0


def test_a_key_is_inherited_with_its_address(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GEMINI_"))]:
        monkeypatch.delenv(name)
    gateway = {"GEMINI_API_KEY": "key", "GOOGLE_GEMINI_BASE_URL": "http://127.0.0.1:1"}
    cloud = {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "account.json")}
    for name, value in (gateway | cloud).items():
        monkeypatch.setenv(name, value)

    def inherited(**more):
        settings = harness.Settings(env=scratch_env(tmp_path), **more)
        env = harness.runtime_for("gemini").environment(settings)
        return {name: env[name] for name in gateway | cloud if name in env}

    assert inherited() == gateway
    assert inherited(provider=harness.Provider(api_key="ours")) == {}
    monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
    assert inherited() == gateway | cloud


async def test_a_key_for_vertex_goes_to_vertex(rig, monkeypatch):
    monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
    monkeypatch.setenv("GOOGLE_API_KEY", rig.model.api_key)
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", rig.model.base_url.removesuffix("/v1"))
    async with connected(rig, provider=None, model=None) as command:
        config = Path(command.env["GEMINI_CLI_HOME"], ".gemini/settings.json").read_text()
        assert json.loads(config)["security"]["auth"] == {"selectedType": "vertex-ai"}
    async with rig.open(provider=None, model="gemini-2.5-pro") as client:
        assert (await rig.say(client, "Hello.")).content.startswith("Hello from")


async def test_the_model_is_told_why(rig):
    async def decide(request):
        return harness.Deny("Not on a Friday.")

    async with rig.open(permissions=decide) as client:
        assert "Not on a Friday" in await result(rig, client, "run_shell_command", command="ls")
