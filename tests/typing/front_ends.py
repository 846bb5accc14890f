"""The blocking client and the testing kit, checked as api.py is."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import assert_type

import harness
from harness import blocking, testing


@dataclass
class Verdict:
    approve: bool


def without_trio() -> None:
    agent = testing.ScriptedAgent(testing.Say("Hi")).on("slow", testing.Sleep())
    testing.ScriptedAgent("Hi")  # type: ignore[arg-type]
    with blocking.open_client(agent, timeout=5) as client:
        prompt = client.prompt("Hi").session("s").attach("a.png")
        assert_type(prompt.call(), harness.Response[None])
        assert_type(prompt.call(output=Verdict).output, Verdict)
        assert_type(prompt.submit(), Future[harness.Response[None]])
        assert_type(client.sessions.list(), list[harness.StoredSession])
        with prompt.stream() as turn:
            for event in turn:
                assert_type(event, harness.Event)


async def with_a_scripted_model() -> None:
    async with testing.ScriptedModel(default=testing.Reply("Hi")).serving() as model:
        assert_type(model.requests, list[testing.ModelRequest])
        assert_type(testing.scratch_env("home"), dict[str, str])
