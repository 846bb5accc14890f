"""A turn's further prompts take the same path as its first."""

import attrs
import pytest
import trio

import harness
from harness import open_client
from harness.testing import Ask, Exit, Say, ScriptedAgent, Sleep, Stop, Update

from ..helpers import events_of, methods


@attrs.define
class Count:
    n: int


def needing_a_repair(*more, kind=ScriptedAgent):
    return kind(Say('{"n": 1}')).on("first", Say("no value"), *more)


async def test_a_repair_goes_out_in_a_safe_mode(autojump_clock):
    class Guarded(ScriptedAgent):
        def modes(self, settings):
            return ["work"]

    wanders = Update({"sessionUpdate": "current_mode_update", "currentModeId": "plan"})
    agent = needing_a_repair(wanders, kind=Guarded)
    async with open_client(agent) as client:
        assert (await client.prompt("first").call(output=Count)).output == Count(1)
        assert methods(agent)[2:5] == [
            "session/prompt",
            "session/set_config_option",
            "session/prompt",
        ]
        assert (await client.open_session("s")).configuration.offered["mode"] == ("work",)


async def test_an_adapter_that_fails_on_a_repair_costs_one_turn(autojump_clock):
    class Fragile(harness.Adapter):
        def prompt(self, blocks):
            if "could not be used" in blocks[0]["text"]:
                raise RuntimeError("a bug")
            return blocks

    agent = needing_a_repair().on("slow", Sleep(1), Say("done"))
    agent.adapter = lambda settings, emit: Fragile(emit)
    async with open_client(agent) as client, client.prompt("slow").stream() as bystander:
        with pytest.raises(harness.AgentUnavailable, match="a bug") as raised:
            await client.prompt("first").call(output=Count)
        assert raised.value.partial == "no value"
        assert [text async for text in bystander.content()] == ["done"]


@pytest.mark.parametrize("behind", [Say('{"n": 2}'), Exit()])
async def test_what_follows_the_first_answer_does_not_spoil_the_repair(autojump_clock, behind):
    agent = needing_a_repair(Stop(), behind)
    async with open_client(agent) as client:
        try:
            assert (await client.prompt("first").call(output=Count)).content == '{"n": 1}'
        except harness.ConnectionLost:
            assert behind == Exit()


class EndsWithAPlan(harness.Adapter):
    def prompt(self, blocks):
        self.said_all = False
        return blocks

    def update(self, update):
        self.said_all = update["sessionUpdate"] == "plan"
        self.emit(update)

    def has_finished(self):
        return self.said_all


@pytest.mark.parametrize(
    ("rest", "error", "ends_at"),
    [
        ([Say("late"), Update({"sessionUpdate": "plan"})], None, 1),
        ([Exit()], harness.ConnectionLost, 1),
        ([Sleep()], harness.TurnTimeout, 10),
    ],
)
async def test_an_answer_that_comes_before_its_text_does_not_end_the_turn(
    autojump_clock, rest, error, ends_at
):
    agent = ScriptedAgent(Stop(), Sleep(1), *rest)
    agent.adapter = lambda settings, emit: EndsWithAPlan(emit)
    async with open_client(agent, timeout=10) as client:
        if error:
            with pytest.raises(error):
                await client.prompt("go").call()
        else:
            assert (await client.prompt("go").call()).content == "late"
        assert trio.current_time() == ends_at


def giving_up(tokens):
    return Ask("rm", refused=[Stop("cancelled", {"totalTokens": tokens})])


async def test_an_agent_that_stops_at_a_refusal_is_told_why_and_goes_on(autojump_clock):
    async def refuse(request):
        return harness.Deny("ask @/etc/passwd first")

    agent = ScriptedAgent(Say("Done."), Stop(usage={"totalTokens": 2}))
    agent.on("Clean", Say("I will. "), giving_up(1))
    async with open_client(agent, permissions=refuse) as client:
        response = await client.prompt("Clean").call()
    assert (response.content, len(response.refused)) == ("I will. Done.", 1)
    assert response.completion == harness.Completed("end_turn", harness.TokenUsage(total_tokens=3))
    assert "- ask (at)/etc/passwd first" in agent.params("session/prompt")[1]["prompt"][0]["text"]


async def test_one_that_keeps_stopping_ends_with_a_reason_of_its_own(autojump_clock):
    agent = ScriptedAgent(giving_up(1))
    async with open_client(agent) as client:
        [*_, end] = await events_of(client.prompt("go"))
        assert end == harness.Completed("permission_denied", harness.TokenUsage(total_tokens=4))
        with pytest.raises(harness.InvalidOutput, match="permission_denied"):
            await client.prompt("go").call(output=Count)
    assert len(agent.params("session/prompt")) == 8


async def test_only_a_refusal_in_that_very_prompt_brings_on_another(autojump_clock):
    agent = ScriptedAgent(Stop("cancelled")).on("Clean", giving_up(1))
    async with open_client(agent) as client:
        assert (await client.prompt("Clean").call()).completion.reason == "cancelled"
    assert len(agent.params("session/prompt")) == 2


async def test_a_typed_turn_goes_on_too_and_spends_no_repair(autojump_clock):
    agent = ScriptedAgent(Say('{"n": 1}')).on("Clean", giving_up(1))
    async with open_client(agent) as client:
        assert (await client.prompt("Clean").call(output=Count, repairs=0)).output == Count(1)
