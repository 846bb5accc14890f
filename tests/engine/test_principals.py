"""Whose a conversation is, and which store and process it has."""

import itertools
import os
from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

import harness
from harness import Pool, open_client
from harness.testing import Fail, Recall, ScriptedAgent

from ..helpers import say, usual_agent


async def say_as(client, principal, text, session="s"):
    prompt = client.prompt(text).principal(principal)
    return (await (prompt.session(session) if session else prompt).call()).content


async def listed(client, principal):
    return [stored.id for stored in await client.sessions.list(principal=principal)]


class Homely(harness.Runtime):
    """An agent with a store in each home, which needs one for each principal under "allow-all"."""

    id = "homely"

    def __init__(self, *, can_move=True):
        self.homes = defaultdict(lambda: ScriptedAgent(Recall()))
        self.can_move = can_move

    @asynccontextmanager
    async def connect(self, settings):
        async with self.homes[settings.env.get("HOME")].connect(settings) as stream:
            yield stream

    def needs_own_store(self, settings):
        return settings.permissions == "allow-all"

    async def move_to_own_store(self, settings, own, id, birthmark):
        if self.can_move:
            shared, theirs = (self.homes[each.env.get("HOME")] for each in (settings, own))
            theirs._conversations.append(f"moved{id}", shared._conversations.read(id))
            shared._conversations.delete(id)
            return f"moved{id}"


@pytest.fixture
def counting_ids(monkeypatch):
    """Call this to have scripted agents count their ids from the start."""

    def restart():
        ids = (SimpleNamespace(hex=f"id{number}") for number in itertools.count())
        monkeypatch.setattr(
            "harness.testing._agent_process.uuid", SimpleNamespace(uuid4=ids.__next__)
        )

    restart()
    return restart


@pytest.mark.parametrize("stored", [False, True])
async def test_a_principal_reaches_only_what_is_recorded_as_theirs(tmp_path, stored):
    async with open_client(usual_agent(), state_dir=tmp_path if stored else None) as client:
        sessions = client.sessions
        await say_as(client, "ann", "a throwaway", None)
        await say_as(client, "ann", "closed")
        await sessions.fork("s", "copy", principal="ann")
        for name in ("s", "copy"):
            await sessions.close(name, principal="ann")
        await say_as(client.scoped("web"), "ann", "scoped", None)
        await say(client, "the application's", None)
        anns, [scoped] = await listed(client, "ann"), await listed(client.scoped("web"), "ann")
        [unowned] = await listed(client, None)
        assert (len({*anns, scoped, unowned}), await listed(client, "bob")) == (5, [])
        for id, who in [*itertools.product([*anns, scoped], ["bob", None]), (unowned, "bob")]:
            for attempt in (sessions.load, sessions.resume):
                with pytest.raises((harness.SessionBusy, harness.SessionLost)):
                    await attempt("taken", id, principal=who)
            with pytest.raises((harness.SessionBusy, harness.SessionLost)):
                await sessions.delete(id, principal=who)
        assert harness.UserText("closed") in await sessions.load("a", anns[1], principal="ann")
        await sessions.delete(anns[0], principal="ann")
        assert await listed(client, "ann") == anns[1:]


async def test_the_application_hands_over_only_what_has_no_owner(autojump_clock):
    async with open_client(usual_agent()) as client:
        await say(client, "one")
        [id] = await listed(client, None)
        with pytest.raises(harness.SessionBusy, match="another name"):
            await client.sessions.hand_over(id, to="ann")
        await client.sessions.close("s")
        await client.sessions.hand_over(id, to="ann")
        with pytest.raises(harness.SessionBusy, match="another principal"):
            await client.sessions.hand_over(id, to="bob")
        await client.sessions.resume("s", id, principal="ann")
        assert (await say_as(client, "ann", "recall"), await listed(client, None)) == ("one", [])


async def test_a_delete_that_fails_leaves_the_conversation_its_owners(autojump_clock):
    async with open_client(usual_agent().before("session/delete", Fail())) as client:
        await say_as(client, "ann", "one", None)
        [id] = await listed(client, "ann")
        with pytest.raises(harness.AgentError):
            await client.sessions.delete(id, principal="ann")
        assert (await listed(client, "ann"), await listed(client, None)) == ([id], [])


async def test_only_a_principals_latest_conversations_are_recorded(autojump_clock):
    async with open_client(usual_agent(), pool=Pool(max_names=3, session_ttl=1)) as client:
        await say_as(client, "ann", "named")
        for _ in range(10):
            await say_as(client, "ann", "x", None)
        await trio.sleep(10)
        assert len(await listed(client, "ann")) == 4
        assert await say_as(client, "ann", "recall") == "named"


@pytest.mark.parametrize("next_owner", ["bob", "ann", None])
async def test_a_reused_id_is_not_the_old_conversation(tmp_path, counting_ids, next_owner):
    async with open_client(usual_agent(), state_dir=tmp_path) as client:
        await say_as(client, "ann", "ann's words")
    counting_ids()
    async with open_client(usual_agent(), state_dir=tmp_path) as client:
        await say_as(client, next_owner, "a secret", None)
        with pytest.raises(harness.SessionLost, match="reused"):
            await say_as(client, "ann", "recall")
        assert await say_as(client, "ann", "recall") == ""
        assert ("id0" in await listed(client, "ann")) == (next_owner == "ann")


async def test_nor_is_one_that_was_reused_behind_our_back(tmp_path, counting_ids):
    class Marking(ScriptedAgent):
        async def birthmark(self, request, id):
            return self.mark

    first, second = Marking(Recall()), Marking(Recall())
    first.mark, second.mark = "monday", "tuesday"
    async with open_client(first, state_dir=tmp_path) as client:
        await say_as(client, "ann", "ann's words")
    counting_ids()
    async with open_client(second) as client:
        await say(client, "a secret")
    async with open_client(second, state_dir=tmp_path) as client:
        assert await listed(client, "ann") == []
        with pytest.raises(harness.SessionLost):
            await client.sessions.delete("id0", principal="ann")
        for attempt in (client.sessions.load, client.sessions.resume):
            with pytest.raises(harness.SessionLost):
                await attempt("s", "id0", principal="ann")


async def test_principals_share_a_process_unless_they_need_a_store(autojump_clock, counting_ids):
    agent = Homely()
    async with open_client(agent) as client:
        for who in ("ann", "bob", None):
            await say_as(client, who, "x", "shared")
        assert client.statistics().processes == 1
        view = client.using(permissions="allow-all")
        for who in ("ann", "bob"):
            counting_ids()  # As an agent does in each store.
            await say_as(view, who, f"{who}'s")
        assert [await say_as(client, who, "x") for who in ("ann", "bob")] == ["ann's", "bob's"]
        assert await say_as(client, "ann", "y", "shared") == "x"
        await view.sessions.delete("id0", principal="bob")
        assert await say_as(view, "ann", "z") == "ann's | x"
        homes = [home for home in agent.homes if home]
        assert len(homes) == 2
    assert not any(map(os.path.exists, homes))


@pytest.mark.parametrize("can_move", [True, False])
async def test_a_shared_conversation_goes_on_where_commands_can_run(tmp_path, can_move):
    agent = Homely(can_move=can_move)
    async with open_client(agent, state_dir=tmp_path) as client:
        for who in ("ann", "bob"):
            await say_as(client, who, f"{who}'s")
    for words in ("", " | again"):
        async with open_client(agent, state_dir=tmp_path, permissions="allow-all") as client:
            for who in ("ann", "bob"):
                assert await say_as(client, who, "again") == f"{who}'s{words}"
            assert client.statistics().processes == 2
            assert len(await listed(client, "ann")) == 1
    assert len(agent.homes[None]._conversations.ids()) == (0 if can_move else 2)


async def test_a_delete_outlasts_a_passing_refusal(autojump_clock):
    async def recover():
        await trio.sleep(1)
        agent.before("session/delete")

    agent = usual_agent().before("session/delete", Fail("locked"))
    agent.is_transient = lambda error: "locked" in str(error)
    async with open_client(agent) as client, trio.open_nursery() as nursery:
        await say(client, "one")
        nursery.start_soon(recover)
        await client.sessions.delete((await client.sessions.names())["s"])
        assert await listed(client, None) == []
