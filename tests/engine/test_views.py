"""Views with other settings, on one pool."""

import gc
import weakref

import pytest
import trio

import harness
import harness.blocking
from harness import Pool, open_client
from harness.testing import Ask, Say, ScriptedAgent, Sleep

from ..helpers import methods, say, usual_agent

ASK = Ask("change", allowed=[Say("yes")], refused=[Say("no")])


class Launches(ScriptedAgent):
    """Notes the settings of each start, and the most processes that it ever had."""

    def __init__(self, *steps, **keywords):
        super().__init__(*steps, **keywords)
        self.launched, self.most = [], 0

    def connect(self, settings):
        self.launched.append(settings)
        self.most = max(self.most, self.running + 1)
        if settings.env.get("BROKEN"):
            raise harness.AgentUnavailable("broken")
        return super().connect(settings)


@pytest.fixture
def folders(tmp_path):
    made = [tmp_path.resolve() / str(number) for number in range(200)]
    for folder in made:
        folder.mkdir()
    return made


async def test_many_workspaces_at_once_keep_to_the_pool(autojump_clock, folders):
    agent = Launches(Sleep(1), harness.testing.Recall())

    async def work(folder):
        await say(client.using(workspace=folder), f"in {folder.name}")
        await client.using(workspace=folder).sessions.list()
        assert await say(client.using(workspace=str(folder)), "again") == f"in {folder.name}"

    async with open_client(agent, pool=Pool(max_processes=3), timeout=10**4) as client:
        async with trio.open_nursery() as nursery:
            for folder in folders:
                nursery.start_soon(work, folder)
        assert (await client.sessions.names(), client.sessions.opened()) == ({}, [])
    assert agent.most == 3
    assert sorted(params["cwd"] for params in agent.params("session/new")) == sorted(
        map(str, folders)
    )


async def test_a_view_starts_nothing_and_is_kept_by_nothing(autojump_clock, tmp_path):
    agent = usual_agent()
    async with open_client(agent, pool=Pool(session_ttl=1, process_ttl=1)) as client:
        view = client.using(workspace=tmp_path, model="large")
        assert (view.settings.model, client.settings.model, agent.starts) == ("large", None, 0)
        await say(view, "one")
        settings = weakref.ref(view.settings)
        del view
        await trio.sleep(10)
        gc.collect()
        assert settings() is None


async def test_views_compose_with_each_other_and_with_scopes(autojump_clock, tmp_path):
    async with open_client(usual_agent(), mode="plan") as client:
        await say(client.scoped("web").using(workspace=tmp_path), "one")
        view = client.using(model="large").using(workspace=tmp_path)
        assert await say(view, "recall") == ""
        assert await say(view.scoped("web"), "recall") == "one"
        assert await say(view, "options") == "large plan"


@pytest.mark.parametrize(
    "other",
    [
        {"env": {"KEY": "another"}},
        {"permissions": "edit"},
        {"system_prompt": "Be terse."},
        {"mcp_servers": [harness.StdioServer("files", ["files"])]},
        {"agent_config": {"a": 1}},
        {"provider": harness.Provider(api_key="another")},
    ],
    ids=lambda other: next(iter(other)),
)
async def test_a_name_with_other_settings_is_reopened_under_them(autojump_clock, other):
    agent = Launches(harness.testing.Recall())
    async with open_client(agent) as client:
        await say(client, "one")
        assert await say(client.using(**other), "two") == "one"
        assert await say(client.using(**other), "three") == "one | two"
        assert await say(client, "four") == "one | two | three"
        assert agent.launched == [client.settings, client.using(**other).settings]
    assert methods(agent).count("session/resume") == 2


async def test_turns_that_queue_on_one_name_each_have_their_own_policy(autojump_clock):
    async def allow(request):
        return True

    async def refuse(request):
        return False

    async def check(permissions, wanted):
        assert await say(client.using(permissions=permissions), "go") == wanted

    cases = [(allow, "yes"), (refuse, "no"), ("allow-all", "yes"), ("read-only", "no")]
    async with open_client(ScriptedAgent(ASK)) as client, trio.open_nursery() as nursery:
        for case in cases * 5:
            nursery.start_soon(check, *case)


async def test_settings_of_the_turn_alone_need_no_other_process(autojump_clock):
    agent, seen = usual_agent().on("ask", ASK), []

    def answering(answer):
        async def decide(request):
            return answer

        return decide

    async with open_client(agent, permissions=answering(False)) as client:
        view = client.using(permissions=answering(True), timeout=2, observer=seen.append)
        assert [await say(each, "ask") for each in (client, view, client)] == ["no", "yes", "no"]
        with pytest.raises(harness.TurnTimeout, match="in 2 s"):
            await say(view, "hang")
    assert (agent.starts, len(seen), agent.params("session/resume")) == (1, 2, [])


async def test_a_conversation_that_cannot_move_refuses_other_settings_and_stays(autojump_clock):
    async with open_client(usual_agent(operations=[])) as client:
        await say(client, "one")
        with pytest.raises(harness.UnsupportedOperation, match="other settings"):
            await say(client.using(permissions="allow-all"), "two")
        assert await say(client, "recall") == "one"


async def test_changing_what_was_given_changes_no_view(autojump_clock):
    agent, config = Launches(), {"limits": {"steps": 1}}
    async with open_client(agent) as client:
        first = client.using(agent_config=config)
        config["limits"]["steps"] = 2
        for view in (first, client.using(agent_config=config)):
            await say(view, "go")
    assert [each.agent_config["limits"]["steps"] for each in agent.launched] == [1, 2]


async def test_a_view_that_cannot_start_holds_up_no_other(autojump_clock):
    async with open_client(Launches()) as client:
        broken = client.using(env={"BROKEN": "1"})
        for _ in range(10):
            with pytest.raises(harness.AgentUnavailable):
                await say(broken, "x")
        began = trio.current_time()
        assert (broken.is_alive(), client.is_alive()) == (False, True)
        assert (await say(client, "x"), trio.current_time()) == ("x", began)


async def test_a_views_secrets_are_masked(autojump_clock):
    async with open_client(ScriptedAgent(harness.testing.Fail("bad key sk-view-key"))) as client:
        with pytest.raises(harness.AgentError, match=r"bad key \*\*\*"):
            await say(client.using(env={"API_KEY": "sk-view-key"}), "x")


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"pool": Pool()}, "share the client's pool"),
        ({"state_dir": "state"}, "share the client's state_dir"),
        ({"workspace": "/no/such/folder"}, "is not a folder"),
        ({"timout": 1}, "did you mean 'timeout'"),
        ({"tools": [lambda: None]}, "bad tool name"),
    ],
)
async def test_a_bad_view_is_refused_at_once(keywords, named):
    async with open_client(ScriptedAgent()) as client:
        with pytest.raises(ValueError, match=named):
            client.using(**keywords)


def test_a_blocking_view_takes_plain_callbacks_and_stays_equal(tmp_path):
    def credentials(server, principal):
        return None

    agent = ScriptedAgent(ASK)
    with harness.blocking.open_client(agent) as client:
        for _ in range(2):
            view = client.using(
                workspace=tmp_path, permissions=lambda _: True, mcp_auth=credentials
            )
            assert view.prompt("go").session("s").call().content == "yes"
            view.close()
        assert agent.starts == 1
        assert client.prompt("go").session("s").call().content == "no"
