import os

import pytest
import trio

import harness
from harness import Policy, Rule
from harness.testing import Ask, Call, Say, ScriptedAgent


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work/src").mkdir(parents=True)
    (tmp_path / "work/out").symlink_to(tmp_path)
    (tmp_path / "work/alias").symlink_to("src")
    (tmp_path / "work/deep").symlink_to("src/a/b")
    return tmp_path / "work"


@pytest.fixture
def allows(workspace):
    async def allows(permissions, kind, *paths, name=None, input=None, **settings):
        locations = [{"path": path} for path in paths]
        call = {"toolCallId": "1", "kind": kind, "name": name, "rawInput": input}
        options = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
        params = {"toolCall": call | {"locations": locations}, "options": options}
        agent = ScriptedAgent(Call("session/request_permission", params))
        settings |= {"workspace": workspace, "permissions": permissions}
        async with harness.open_client(agent, **settings) as client:
            response = await client.prompt("go").call()
        allowed = "allow_once" in response.content
        assert len(response.refused) == (not allowed)
        return allowed

    return allows


@pytest.mark.parametrize(
    ("kind", "paths", "presets"),
    [
        ("read", ["src/a"], 3),
        ("search", ["."], 3),
        ("edit", ["alias/new"], 2),
        ("delete", ["src/a"], 2),
        ("read", [], 1),
        ("search", [], 1),
        ("read", ["../work2/a"], 1),
        ("read", ["out/a"], 1),
        ("read", ["out/../a"], 1),
        ("read", ["deep/../../a"], 1),
        ("read", ["~/a"], 1),
        ("move", ["src/a", "/tmp/a"], 1),
        ("edit", [".git/hooks/pre-commit"], 1),
        ("edit", ["sub/.GIT/config"], 1),
        ("execute", ["src"], 1),
        ("fetch", [], 1),
        ("think", [], 1),
        ("unheard-of", ["src"], 1),
        ("read", ["a\0b"], 0),
    ],
)
async def test_presets(allows, kind, paths, presets):
    verdicts = [await allows(each, kind, *paths) for each in ("allow-all", "edit", "read-only")]
    assert verdicts == [True] * presets + [False] * (3 - presets)


@pytest.mark.parametrize(
    ("pattern", "allowed"), [("**/*.py", True), ("/etc/*", False), ("{a,../..}/*", False)]
)
async def test_a_glob_cannot_leave_the_workspace(allows, pattern, allowed):
    assert await allows("read-only", "search", name="Glob", input={"pattern": pattern}) is allowed


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("git diff", True),
        ("  git   diff HEAD~1 -- 'a; b' \"c d\" *.py\n", True),
        (["git", "diff", "a;b"], True),
        ("git difftool", False),
        ("git", False),
        ("PAGER=x git diff", False),
        *[(f"git diff{join}rm x", False) for join in (";", " && ", " | ", "\n", " & ", "\r")],
        *[(f"git diff {word}", False) for word in ("$(x)", "`x`", '"$(x)"', "$X", "<(x)", "{a,b}")],
        *[
            (f"git diff {word}", False)
            for word in ("> x", "2>x", "< x", "'open", "\\\nx", "#'\nx'")
        ],
    ],
)
async def test_command_prefix(allows, line, allowed):
    policy = Policy(allow=[Rule(command="git diff")])
    assert await allows(policy, "execute", input={"command": line}) is allowed


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("git status", True),
        ("git push", False),
        ("/usr/bin/git -C . push", False),
        ("sh -c 'git push'", False),
        ("true; $(echo git) pus''h", False),
        (None, False),
    ],
)
async def test_denied_command(allows, line, allowed):
    policy = Policy("allow-all", deny=[Rule(command="git push")])
    assert await allows(policy, "execute", input={"command": line}) is allowed


async def test_path_rules(allows):
    policy = Policy(
        allow=[Rule(kind="edit", path="src"), Rule(path="out")],
        deny=[Rule(path="src/*.pem"), Rule(kind="read", path="[id]")],
    )
    assert await allows(policy, "edit", "alias/a.py")
    assert await allows(policy, "search", "docs")
    assert await allows(policy, "read", "i")
    for kind, path in [
        ("edit", "src2/a.py"),
        ("edit", "out/a"),
        ("edit", "src/.git/config"),
        ("read", "alias/deep/KEY.pem"),
        ("read", "[id]/a"),
        ("search", "."),
        ("search", "src/deep"),
    ]:
        assert not await allows(policy, kind, path), path


async def test_a_remote_agents_paths(allows, workspace):
    there = {"agent_workspace": "/srv/repo/"}
    assert await allows("edit", "edit", "/srv/repo/src/a", "b", **there)
    for path in ("/srv/repo/../a", "/srv/repo2/a", "/srv/repo/out/a", "~/a", str(workspace / "a")):
        assert not await allows("edit", "edit", path, **there), path


async def test_the_applications_tools_are_allowed_and_cannot_be_imitated(workspace):
    from harness._host.calls import as_mcp_call

    def look_up() -> None: ...

    async def allows(name, *servers, permissions="read-only", tools=(look_up,)):
        settings = harness.Settings(
            workspace=workspace,
            tools=tools,
            permissions=permissions,
            mcp_servers=[harness.StdioServer(server, ["x"]) for server in servers],
        )
        request = harness.PermissionRequest(
            session=None, principal=None, tool_call_id="1", title="app_look_up", name=name
        )
        return await harness.permits(settings, as_mcp_call(settings, request, "{}_".format))

    assert await allows("app_look_up", "other")
    assert not await allows("app_look_up", permissions=Policy(deny=[Rule(tool="look_up")]))
    assert not await allows("app_look_up", tools=())
    assert not await allows("app_look_up", "app_look")
    assert not await allows("other_app_look_up", "other")
    assert not await allows("app_store_buy")
    assert not await allows(None)


async def test_an_mcp_tool_is_no_read_of_the_workspace(allows):
    servers = [harness.StdioServer("db", ["x"])]
    call = {"name": "mcp__db__drop", "mcp_servers": servers}
    assert not await allows("read-only", "read", "src", **call)
    assert await allows(Policy(allow=[Rule(server="db", tool="drop")]), "read", **call)


async def test_callback_decides_what_the_rules_leave(allows, workspace, caplog):
    asked = []

    async def decide(request):
        asked.extend(request.paths)
        return {"yes": True, "truthy": "no"}[os.path.basename(request.paths[0])]

    policy = Policy(decide, allow=[Rule(path="a")], deny=[Rule(path="b")])
    names = ["a", "b", "alias/yes", "truthy", "raises"]
    assert [await allows(policy, "edit", name) for name in names] == [1, 0, 1, 0, 0]
    assert asked == [str(workspace / name) for name in ("src/yes", "truthy", "raises")]
    assert "KeyError" in caplog.text


async def test_a_grant_is_never_widened():
    ask = Ask("x", options=["allow_always"], allowed=[Say("ran")], refused=[Say("held")])
    async with harness.open_client(ScriptedAgent(ask), permissions="allow-all") as client:
        response = await client.prompt("go").call()
    assert (response.content, len(response.refused)) == ("held", 1)


async def test_a_question_is_answered_declined_or_cancelled_with_its_turn(autojump_clock):
    ended = trio.Event()

    async def on_question(question):
        if question.message == "slow":
            try:
                await trio.sleep_forever()
            finally:
                ended.set()
        return {"schema": question.schema["type"]} if question.message == "yes" else None

    agent = ScriptedAgent()
    for message in ("yes", "no", "slow"):
        form = {"mode": "form", "message": message, "requestedSchema": {"type": "object"}}
        agent.on(message, Call("elicitation/create", form))
    async with harness.open_client(agent, on_question=on_question) as client:
        assert '"content": {"schema": "object"}' in (await client.prompt("yes").call()).content
        assert "decline" in (await client.prompt("no").call()).content
        with pytest.raises(harness.TurnTimeout):
            await client.prompt("slow").call()
        with trio.fail_after(1):
            await ended.wait()
        await trio.sleep(1)
    assert {"action": "cancel"} in [message.get("result") for message in agent.received]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Rule, "needs a kind"),
        (lambda: Rule(kind="exec"), "did you mean 'execute'"),
        (lambda: Rule(command="git diff | less"), "first words"),
        (lambda: Rule(command="git *"), "first words"),
        (lambda: Rule(command="rm", path="src"), "by path"),
        (lambda: Policy(allow=["git diff"]), "lists of Rule"),
        (lambda: harness.Settings(permissions="readonly"), "'read-only'"),
    ],
)
def test_bad_policies(make, message):
    with pytest.raises(ValueError, match=message):
        make()


LONG = "delete_every_repository_of_the_organisation_and_all_of_its_forks"


@pytest.mark.parametrize(
    ("tool", "server", "name"),
    [
        ("repo.delete", "my-db", "repo_delete"),
        ("repo/Delete", "my_db", "repo-delete"),
        ("repo.delete", None, "mcp__my_db__repo_delete"),
        ("repo.delete", None, "MY_DB_repo_delete"),
        ("repo.delete", "my-db", "repo_delete_0a1b2c3d4e5f"),
        (LONG, "my-db", LONG[:40] + "_0a1b2c3d4e5f"),
        (LONG, None, f"mcp_my-db_{LONG[:20]}...{LONG[-30:]}"),
    ],
)
async def test_a_respelt_tool_is_denied_and_not_allowed(bench, tool, server, name):
    for rule in (Rule(server="my-db", tool=tool), Rule(tool=tool), Rule(server="my-db")):
        assert await bench.reason(Policy("allow-all", deny=[rule]), server=server, name=name)
    policy = Policy(allow=[Rule(server="my-db", tool=tool)])
    assert await bench.reason(policy, server=server, name=name)
    policy = Policy("allow-all", deny=[Rule(server="my-db", tool=tool)])
    assert not await bench.reason(policy, server="my-db", name="repo_delete_label")
    assert not await bench.reason(policy, server="other", name=tool)


async def test_no_policy_answers_a_question_of_many_choices():
    options = [{"optionId": colour, "kind": "allow_once"} for colour in ("red", "green", "blue")]
    params = {"toolCall": {"toolCallId": "1", "title": "Which colour?"}, "options": options}
    agent = ScriptedAgent(Call("session/request_permission", params))
    async with harness.open_client(agent, permissions="allow-all") as client:
        response = await client.prompt("go").call()
    assert "cancelled" in response.content
    assert "question" in response.refused[0].reason


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Policy(), [0, 0, 0, 1]),
        (Policy("edit"), [1, 0, 0, 1]),
        (Policy(allow=[Rule(command="make")]), [1, 0, 1, 1]),
        (Policy("run"), [1, 1, 1, 1]),
        (Policy("run", deny=[Rule(kind="execute"), Rule(kind="edit")]), [0, 0, 0, 0]),
    ],
)
def test_what_a_policy_could_allow(policy, expected):
    commands = [policy.runs_any_command, policy.may_run_programs, policy.may_run_commands]
    assert [policy.may_change_files, *commands] == expected
