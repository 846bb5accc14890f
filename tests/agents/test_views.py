"""Views and idle names on the real agents."""

import attrs
import pytest

import harness
from harness.testing import ScriptedModel
from harness.testing._contract.rig import SESSION, until


async def test_a_name_runs_under_each_views_own_settings(rig):
    path, second = rig.workspace / "new.txt", rig.outside / "second"
    second.mkdir()
    write, mark = rig.subject.write(path, "x"), rig.subject.mcp("tracker", "mark")
    policy = harness.Policy("edit", allow=[harness.Rule(server="tracker")])

    def with_server(name):
        server = attrs.evolve(rig.server(name), name="tracker")
        return client.using(permissions=policy, mcp_servers=[server], sandbox=False)

    async with (
        ScriptedModel(api_key="another-key").serving() as other_model,
        rig.open(pool=harness.Pool(max_processes=2)) as client,
    ):
        await rig.say(with_server("one"), "Remember the heron.")
        await rig.use(with_server("two"), mark)
        assert [(rig.outside / name).exists() for name in ("one", "two")] == [False, True]
        await rig.use(client, write)
        assert not path.exists()
        # Claude goes on listing a tool that it once had, so only a call tells.
        (rig.outside / "two").unlink()
        await rig.use(client.using(permissions="allow-all"), mark)
        assert not (rig.outside / "two").exists()

        provider = harness.Provider(base_url=other_model.base_url, api_key="another-key")
        before = len(rig.model.requests)
        await rig.say(client.using(provider=provider), "Remember the ibis.")
        assert (len(rig.model.requests), "heron" in other_model.requests[-1].text) == (before, True)

        await rig.use(client.using(permissions="edit"), write)
        assert (path.exists(), "ibis" in rig.last.text) == (True, True)
        await rig.say(client.using(workspace=second), "Who is there?")
        assert ("heron" in rig.last.text, str(second) in rig.last.text) == (False, True)
        assert client.statistics().processes == 2


async def test_an_idle_name_continues_until_the_agent_says_that_it_is_gone(rig):
    async with rig.open(pool=harness.Pool(session_ttl=0.1)) as client:
        await rig.say(client, "Remember the heron.")
        await until(lambda: not client.statistics().sessions)
        await rig.say(client, "Still there?")
        assert "heron" in rig.last.text
        await until(lambda: not client.statistics().sessions)

        emptied = client.using(env=harness.testing.scratch_env(rig.outside / "home"))
        with pytest.raises(harness.SessionLost):
            await rig.say(emptied, "And now?")
        assert SESSION not in await client.sessions.names()


async def test_a_view_with_a_provider_never_runs_on_the_login(rig):
    rig.model.models = tuple(rig.subject.real_models)
    login = rig.subject.log_in(rig.home, rig.model)
    async with (
        ScriptedModel(api_key="another-key").serving() as other_model,
        rig.open(**{"model": rig.model.models[0], "env": rig.fenced(), **login}) as client,
    ):
        await rig.say(client, "Remember the heron.")
        provider = harness.Provider(base_url=other_model.base_url, api_key="another-key")
        view = client.using(provider=provider, model=other_model.models[0])
        if client.runtime_id == "codex":
            with pytest.raises(harness.AgentError, match="model provider"):
                await rig.say(view, "Remember the ibis.")
        else:
            await rig.say(view, "Remember the ibis.")
            assert "heron" in other_model.requests[-1].text
        assert not rig.saw("ibis")
        await rig.say(client, "And now?")
        assert "heron" in rig.last.text
        assert "And now?" in rig.last.text
