"""Principals' stores on Codex, on Gemini, and on a real agent that is given as a command."""

import pytest

import harness
from harness.testing._contract.principals import _holding as holding
from harness.testing._contract.principals import _turn as turn
from harness.testing._contract.rig import SESSION

from ..conftest import need
from ..installs import AGENTS
from ..sandbox.backends import backend  # noqa: F401
from .subjects import put

pytestmark = pytest.mark.agents
everywhere = pytest.mark.usefixtures("backend")


@pytest.fixture
def install(request):
    return need(AGENTS[request.param])


def on(*names):
    return pytest.mark.parametrize("install", names, indirect=True)


@on("codex")
@pytest.mark.parametrize("order", [("main", "copy"), ("copy", "main")])
async def test_a_fork_and_its_parent_move_one_by_one(rig, order):
    async def say(client, name, text):
        await client.prompt(text).session(name).principal("ann").call()
        return rig.last.text

    state = rig.outside / "state"
    async with rig.open(state_dir=state) as client:
        await say(client, "main", "Of both.")
        await client.sessions.fork("main", "copy", principal="ann")
        for name in order:
            await say(client, name, f"Of {name}.")
    first, second = order
    async with rig.open(state_dir=state) as client:
        running = client.using(permissions="run")
        for view, name, other in [
            (running, *order),
            (client, second, first),
            (running, second, first),
        ]:
            id = (await client.sessions.names(principal="ann"))[name]
            history = repr(await view.sessions.load(name, id, principal="ann"))
            for text in (history, await say(view, name, "Go on.")):
                assert [f"Of {each}." in text for each in ("both", name, other)] == [1, 1, 0]
            assert not holding(rig.home, f"Of {first}.")
            assert view is running or not holding(state, f"Of {second}.")
        assert len(await running.sessions.list(principal="ann")) == 2
    assert not holding(rig.home, "Of both.", f"Of {second}.")


@on("codex", "gemini")
async def test_a_conversation_that_is_handed_over_moves_once(rig):
    async with rig.open(state_dir=(state := rig.outside / "state")) as client:
        await rig.say(client, "The heron.")
        id = (await client.sessions.names())[SESSION]
        await client.sessions.close(SESSION)
        await client.sessions.hand_over(id, to="ann")
        running = client.using(permissions="run")
        # As if a program had been killed after the move, and before it could note that.
        view = running._view
        own = view.with_own_store(client._engine.names.folder_of("ann"))
        await view.runtime.move_to_own_store(view.settings, own.settings, id, None)
        assert "The heron." in repr(await running.sessions.load(SESSION, id, principal="ann"))
        assert "The heron." in await turn(rig, running, "ann", "Go on.")
        if "list" in rig.subject.can:
            assert [each.id for each in await running.sessions.list(principal="ann")] == [id]
    assert holding(state, "The heron.")
    assert not holding(rig.home, "The heron.")


@on("codex")
async def test_a_refused_delete_shows_no_conversation(rig):
    async with rig.open() as client:
        await turn(rig, client, "ann", "The heron.")
        [chat] = holding(rig.home / ".codex/sessions", "The heron.")
        patch = f"apply_patch <<'EOF'\n*** Begin Patch\n*** Delete File: {chat}\n*** End Patch\nEOF"
        assert "heron" not in await turn(rig, client, "bob", "Delete.", rig.subject.shell(patch))


@on("gemini")
async def test_an_edit_that_does_not_fit_shows_no_conversation(rig):
    async with rig.open(agent_config={"tools": {"disableLLMCorrection": False}}) as client:
        await turn(rig, client, "ann", "The heron.")
        [chat] = holding(rig.home, "The heron.")
        edit = {"file_path": str(chat), "instruction": "Mend it", "new_string": "b"}
        tools = [
            harness.testing.ToolUse("replace", edit | {"old_string": old})
            for old in ("zzz", "sessionId")
        ]
        assert "heron" not in await turn(rig, client, "bob", "Edit.", *tools)
        assert all("policy" in result for result in rig.last.tool_results)
        assert len(rig.last.tool_results) == 2


@on("codex", "gemini")
async def test_with_the_sandbox_off_each_has_a_store_all_the_same(rig, monkeypatch):
    monkeypatch.setenv("ACP_HARNESS_SANDBOX", "none")
    async with rig.open(permissions="allow-all", sandbox=False, state_dir=rig.outside) as client:
        await turn(rig, client, "ann", "The heron.")
    assert holding(rig.outside, "The heron.")
    assert not holding(rig.home, "The heron.")


def as_a_command(rig, lend=True):
    options = {"baseURL": rig.model.base_url, "apiKey": rig.model.api_key}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": options,
        "models": {"scripted-a": {}},
    }
    config = {"model": "m/scripted-a", "enabled_providers": ["m"], "provider": {"m": provider}}
    put(file := rig.home / ".config/opencode/opencode.json", config)
    installed = [file.with_name(name) for name in ("node_modules", "package-lock.json")]
    return harness.open_client(
        [rig.settings["executable"], "acp"],
        workspace=rig.workspace,
        env=rig.fenced(),
        state_dir=rig.outside / "state",
        sandbox=harness.Sandbox(read=[file, *installed]) if lend else None,
        permissions="allow-all",
    )


@everywhere
@on("opencode-1")
async def test_an_unknown_agent_has_a_home_for_each_principal(rig):
    def look():
        files = " ".join(map(str, holding(rig.home.parent, "-SECRET")))
        return rig.subject.shell(f"grep -aho '[a-z]*-SECRE[T]' {files} | sort -u; git --version")

    async with as_a_command(rig) as client:
        await turn(rig, client, None, "old-SECRET")
        id = (await client.sessions.names())[SESSION]
        await client.sessions.close(SESSION)
        await turn(rig, client, "ann", "ann-SECRET")
        await turn(rig, client, "bob", "bob-SECRET")
        seen = await turn(rig, client, "bob", "Look.", look())
        assert "bob-SECRET" in rig.last.tool_results[-1]
        assert "git version" in rig.last.tool_results[-1]
        assert "ann-SECRET" not in seen
        assert "old-SECRET" not in seen
    async with as_a_command(rig, lend=False) as client:
        await client.sessions.hand_over(id, to="cat")
        await client.sessions.load(SESSION, id, principal="cat")
        seen = await turn(rig, client, "cat", "Look.", look())
        assert "old-SECRET" in rig.last.tool_results[-1]
        assert "ann-SECRET" not in seen
    async with as_a_command(rig) as client:
        assert "ann-SECRET" in await turn(rig, client, "ann", "Go on.")
    assert not holding(rig.home, "ann-SECRET", "bob-SECRET")
