"""Claude's own gaps, and its login."""

import json
import os

import harness
from harness.testing import Reply, ToolUse

from .subjects import put
from .support import install, on, result  # noqa: F401

pytestmark = on("claude")


async def test_a_notebook_is_edited_like_any_file(rig):
    cell = {"cell_type": "code", "id": "a", "source": "old", "metadata": {}, "outputs": []}
    path = rig.workspace / "a.ipynb"
    put(path, {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    for permissions, source in [("read-only", "old"), ("edit", "new")]:
        async with rig.open(permissions=permissions) as client:
            change = Reply(tool=rig.subject.notebook(path, "new"))
            events = await rig.events(client, Reply(tool=rig.subject.read(path)), change)
        assert "".join(json.loads(path.read_text())["cells"][0]["source"]) == source
        assert [e.kind for e in events if isinstance(e, harness.ToolCallStarted)] == [
            "read",
            "edit",
        ]


async def test_every_command_is_asked_about_and_starts_in_the_workspace(rig):
    put(rig.home / ".claude/settings.json", {"sandbox": {"enabled": True}})
    put(rig.workspace / "sub/a", "")
    asked = []

    async def allow(request):
        asked.append(request.command)
        return True

    async with rig.open(permissions=allow) as client:
        for line in (lines := ["ls", "git status", "cd sub", "pwd"]):
            await rig.use(client, rig.subject.shell(line))
    assert (asked, result(rig)) == (lines, str(rig.workspace))


async def test_it_filters_a_search_with_its_own_ripgrep(rig, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"].partition(os.pathsep)[2])  # The rig's is first.
    for name in ("a.txt", ".env"):
        put(rig.workspace / name, "needle")
    async with rig.open() as client:
        await rig.use(client, rig.subject.search(rig.workspace, "needle"))
        assert result(rig) == "a.txt:1:needle"
        await rig.use(client, ToolUse("Glob", {"pattern": "*.txt"}))
        assert result(rig) == "a.txt"


async def test_a_login_beside_its_folder_works(rig):
    env = {k: v for k, v in rig.settings["env"].items() if k != "CLAUDE_CONFIG_DIR"}
    env["ANTHROPIC_BASE_URL"] = rig.model.base_url.removesuffix("/v1")
    put(rig.home / ".claude.json", {"primaryApiKey": rig.model.api_key})
    async with rig.open(provider=None, model=None, env=env) as client:
        await rig.say(client, "Hello.")
        await client.prompt("Hello.").call()
    assert rig.last.api_key == rig.model.api_key
    assert json.loads((rig.home / ".claude.json").read_text())["primaryApiKey"] == rig.model.api_key


async def test_a_token_that_is_saved_by_rename_reaches_the_login(rig):
    keywords = rig.subject.log_in(rig.home, rig.model)
    # The provider's token service is out of reach, so a command saves one as Claude would.
    save = "import os; p = os.environ['CLAUDE_CONFIG_DIR'] + '/.credentials.json'\n"
    save += "open(p + '.tmp', 'w').write(open(p).read().replace('fake-refresh', 'newer'))\n"
    put(rig.workspace / "save.py", save + "os.rename(p + '.tmp', p)")
    policy = harness.Policy(allow=[harness.Rule(kind="execute")])
    async with rig.open(permissions=policy, model=None, **keywords) as client:
        await rig.use(client, rig.subject.shell("python3 save.py"))
    assert "newer" in (rig.home / ".claude/.credentials.json").read_text()
