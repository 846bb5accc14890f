"""What holds alike on OpenCode, goose and Claude, each by its own means."""

import re

import attrs

import harness
from harness import Policy, Rule
from harness.testing import Reply, ScriptedModel, ToolUse
from harness.testing._contract.rig import SESSION

from ..docs import example
from ..host.mcp_peers import Tracker
from .subjects import put
from .support import install, on, result  # noqa: F401
from .test_runtimes import users_own_setup

four = on("opencode-1", "opencode-2", "goose", "claude")
COMMANDS = Policy(allow=[Rule(kind="execute")])
KEY = "dummy-0123456789-key"


def holding(folder, text):
    return [p for p in folder.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


@four
async def test_a_key_goes_where_the_shell_says_and_to_no_command(rig, pinned, monkeypatch):
    rig.model.api_key, url = KEY, rig.model.base_url
    root, model = url.removesuffix("/v1"), None
    shell = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": root}
    if pinned == "goose":
        shell = {"OPENAI_API_KEY": KEY, "OPENAI_HOST": root}
        shell |= {"GOOSE_PROVIDER": "openai", "GOOSE_MODEL": "scripted-a"}
    elif pinned != "claude":
        shell["ANTHROPIC_BASE_URL"], model = url, "anthropic/claude-sonnet-4-6"
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    fence = {"HTTPS_PROXY": root, "NO_PROXY": "127.0.0.1"}  # Any other host ends at our server.
    inheriting = {"provider": None, "model": model, "env": rig.settings["env"] | fence}
    given = {"provider": harness.Provider(base_url=url, api_key=KEY, headers={"X-Key": KEY})}
    for keywords in (inheriting, given):
        async with rig.open(permissions=COMMANDS, **keywords) as client:
            await rig.use(client, rig.subject.shell("env"))
        assert rig.last.api_key == KEY
        assert "HOME=" in result(rig)
        assert not rig.saw(KEY)
    assert not holding(rig.home, KEY)


@four
async def test_what_is_stored_is_private_and_has_no_secret(rig):
    exec(example("mcp-oauth"), manual := {})
    async with Tracker().serving() as tracker:
        await tracker.sign_in(manual["oauth"], "ann")
        token = next(iter(tracker.issued))
        servers = [
            harness.HttpServer("tracker", tracker.url, {"Authorization": f"Bearer {token}"}),
            attrs.evolve(rig.server("db"), env={"TOKEN": KEY}),
        ]
        async with rig.open(mcp_servers=servers) as client:
            await rig.say(client, "My private words.")
    assert not holding(rig.home, token) + holding(rig.home, KEY)
    stored = holding(rig.home, "My private words.")
    assert stored
    for path in stored:
        way = [each for each in (path, *path.parents) if rig.home in each.parents]
        assert any(not each.stat().st_mode & 0o077 for each in way), path


@four
async def test_a_reopened_conversation_has_none_of_its_old_settings(rig):
    def servers(tracker, name):
        token = next(iter(tracker.issued))
        tell = f'echo "$WHO" >> {rig.outside}/who; exec "$@"'
        return [
            harness.HttpServer("tracker", tracker.url, {"Authorization": f"Bearer {token}"}),
            harness.StdioServer(
                "db", ["sh", "-c", tell, "", *rig.server("db").command], {"WHO": name}
            ),
        ]

    exec(example("mcp-oauth"), manual := {})
    settings = {"permissions": Policy(allow=[Rule(server="tracker")]), "sandbox": False}
    async with (
        ScriptedModel(api_key="own-key", models=["own-model"]).serving() as own,
        Tracker().serving() as old,
        Tracker().serving() as new,
    ):
        await old.sign_in(manual["oauth"], "ann")
        await new.sign_in(manual["oauth"], "bob")
        users_own_setup(rig.subject.runtime, rig.home, own.base_url, own.api_key)
        logged_in = settings | {"provider": None, "model": None}
        async with rig.open(mcp_servers=servers(old, "ann"), **logged_in) as client:
            await rig.say(client, "Hello.")
            id = (await client.open_session(SESSION)).id
        (rig.outside / "who").unlink()

        async with rig.open(mcp_servers=servers(new, "bob"), **settings) as client:
            await client.sessions.load(SESSION, id)
            await rig.use(client, rig.subject.mcp("tracker", "whoami"))
        assert "signed in as bob" in result(rig)
        assert set((rig.outside / "who").read_text().split()) == {"bob"}
        assert len(own.requests) == 1

        asked = len(rig.model.requests)
        async with rig.open(**logged_in) as client:
            await client.sessions.load(SESSION, id)
            own.on("Who?", Reply(tool=rig.subject.mcp("tracker", "whoami")))
            await rig.say(client, "Who?")
        assert (len(own.requests), len(rig.model.requests)) == (3, asked)
        assert "signed in" not in str(own.requests[-1].tool_results)


@on("goose")
async def test_a_reopened_conversation_leaves_its_old_provider(rig):
    async with ScriptedModel(api_key="own-key").serving() as own:
        old = {"GOOSE_PROVIDER": "anthropic", "GOOSE_MODEL": "scripted-a"}
        old |= {"ANTHROPIC_HOST": own.base_url.removesuffix("/v1"), "ANTHROPIC_API_KEY": "own-key"}
        env = rig.settings["env"] | old
        async with rig.open(provider=None, model=None, env=env) as client:
            await rig.say(client, "Hello.")
            id = (await client.open_session(SESSION)).id
        async with rig.open(env=env) as client:
            await client.sessions.load(SESSION, id)
            await rig.say(client, "Hello.")
            assert (await client.open_session(SESSION)).configuration.applied(
                "provider"
            ) == "openai"
    assert (len(own.requests), len(rig.model.requests)) == (1, 1)


@four
async def test_a_session_reads_back_its_own_saved_result_alone(rig):
    async def dump() -> str:
        """The report."""
        return "".join(f"row {n} of the quarterly report, with some padding\n" for n in range(6000))

    reads = []

    def follow(request):
        path = re.search(rf"{rig.home}/[\w./-]+\w", request.tool_results[0])[0]
        read = rig.subject.read(path)
        reads.append(ToolUse(read.name, {**read.arguments, "limit": 5}))
        return Reply(tool=reads[0])

    async with rig.open(tools=[dump]) as client:
        prompt = rig.script(Reply(tool=rig.subject.mcp("app", "dump")), follow)
        assert not (await rig.say(client, prompt)).refused
        assert "row 4 of" in result(rig)
        assert (await client.prompt(rig.script(Reply(tool=reads[0]))).call()).refused


@on("opencode-1", "opencode-2", "claude")
async def test_a_search_leaves_out_what_is_protected(rig):
    key = "-----BEGIN PRIVATE KEY-----\nneedleAAAAAAAAAAAAAAAA hidden\n"
    files = dict.fromkeys([".env", "sub/.ENV.local", "st[a]te/other"], "needle hidden")
    files |= dict.fromkeys([".env.example", "a.txt", "cert.pem"], "needle shown")
    for name, text in (files | {"key.pem": key}).items():
        put(rig.workspace / name, text)
    search = rig.subject.search(rig.workspace, "needle")
    glob = "glob" if rig.subject.runtime == "claude" else "include"
    async with rig.open(sandbox=False, state_dir=rig.workspace / "st[a]te") as client:
        for more in ({}, {glob: "*"}):
            await rig.use(client, ToolUse(search.name, search.arguments | more))
            assert not rig.saw("needle hidden")
            assert not rig.saw("AAAA hidden")
            assert result(rig).count("needle shown") == 3


@four
async def test_an_overwrite_shows_the_old_text(rig):
    put(path := rig.workspace / "a", "old\n")
    asked = []

    async def allow(request):
        asked.extend(request.diffs)
        return True

    async with rig.open(permissions=allow) as client:
        tools = (rig.subject.read(path), rig.subject.write(path, "new\n"))
        events = await rig.events(client, *(Reply(tool=tool) for tool in tools))
    shown = [diff for event in events for diff in getattr(event, "diffs", ())]
    for diffs in (asked, shown):
        assert {(d.old_text.strip(), d.new_text.strip()) for d in diffs} == {("old", "new")}


@on("opencode-1", "opencode-2", "claude")
async def test_a_key_in_a_file_that_the_users_config_names_is_in_reach(rig):
    put(rig.home / "keys/model", rig.model.api_key)
    spelling = "{file:~/keys/model}"
    [config] = users_own_setup(rig.subject.runtime, rig.home, rig.model.base_url, spelling)
    put(config, config.read_text().replace(f"echo {spelling}", "cat ~/keys/model"))
    rig.model.models = ("own-model",)
    async with rig.open(provider=None, model=None) as client:
        await rig.say(client, "Hello.")
    assert rig.last.api_key == rig.model.api_key


@on("goose", "claude")
async def test_an_agent_that_goes_on_is_told_why(rig):
    async def deny(request):
        return harness.Deny("Not on a Friday.")

    async with rig.open(permissions=deny) as client:
        response = await rig.use(client, rig.subject.shell("touch a"))
    assert (response.content, len(rig.model.requests)) == ("done", 2)
    assert rig.saw("Not on a Friday.")
    assert not (rig.workspace / "a").exists()


@on("goose")
async def test_a_key_in_env_reaches_no_command_that_we_run(rig):
    login = {"GOOSE_PROVIDER": "openai", "GOOSE_MODEL": "scripted-a"}
    login |= {"OPENAI_BASE_URL": rig.model.base_url, "OPENAI_API_KEY": rig.model.api_key}
    env = rig.settings["env"] | login
    async with rig.open(provider=None, env=env, permissions=COMMANDS) as client:
        await rig.use(client, rig.subject.shell("env"))
    assert "OPENAI_BASE_URL=" in result(rig)
    assert "OPENAI_API_KEY=" not in result(rig)
