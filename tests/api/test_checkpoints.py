"""Every public async method is a checkpoint."""

import inspect

import pytest
import trio
import trio.testing

import harness
from harness.testing import Say, ScriptedAgent

REQUEST = harness.PermissionRequest(session=None, principal=None, tool_call_id="1", title="rm")
CALLS = {
    "Client.harness_info": lambda client, id: client.harness_info(),
    "Client.open_session": lambda client, id: client.open_session("a"),
    "Client.protocol_version": lambda client, id: client.protocol_version(),
    "Prompt.call": lambda client, id: client.prompt("x").session("a").call(),
    "Sessions.close": lambda client, id: client.sessions.close("unknown"),
    "Sessions.delete": lambda client, id: client.sessions.delete(id),
    "Sessions.fork": lambda client, id: client.sessions.fork("a", "b"),
    "Sessions.hand_over": lambda client, id: client.sessions.hand_over("other", to="ann"),
    "Sessions.list": lambda client, id: client.sessions.list(),
    "Sessions.load": lambda client, id: client.sessions.load("a", id),
    "Sessions.names": lambda client, id: client.sessions.names(),
    "Sessions.resume": lambda client, id: client.sessions.resume("a", id),
    "Sessions.supports": lambda client, id: client.sessions.supports(harness.Operation.LOAD),
    "permits": lambda client, id: harness.permits(client.settings, REQUEST),
}
HOOKS = (harness.Adapter, harness.AgentSession, harness.Runtime, harness.Transport)


def test_none_is_left_out():
    found = set()
    for name in harness.__all__:
        value = getattr(harness, name)
        if inspect.iscoroutinefunction(value):
            found.add(name)
        elif isinstance(value, type) and not any(hook in value.__mro__ for hook in HOOKS):
            members = inspect.getmembers(value, inspect.iscoroutinefunction)
            found |= {f"{name}.{member}" for member, _ in members if member[0] != "_"}
    assert found == CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
async def test_it_yields_and_can_be_cancelled(autojump_clock, name):
    async with harness.open_client(ScriptedAgent()) as client:
        id = (await client.open_session("a")).id
        with trio.CancelScope() as scope:
            scope.cancel()
            await CALLS[name](client, id)
        assert scope.cancelled_caught
        with trio.testing.assert_checkpoints():
            await CALLS[name](client, id)


async def test_so_are_a_stream_and_the_start_of_its_iteration(autojump_clock):
    async with harness.open_client(ScriptedAgent(Say("x", repeat=3))) as client:
        with trio.testing.assert_checkpoints():
            async with client.prompt("x").stream():
                pass
        async with client.prompt("x").stream() as turn:
            await trio.sleep(1)
            with trio.testing.assert_checkpoints():
                await anext(turn)
            assert turn.take_nowait(2) == [harness.Text("x")] * 2
            assert (turn.take_nowait(), turn.take_nowait()) == ([turn.outcome], [])
