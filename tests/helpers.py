import json
import math
from contextlib import asynccontextmanager

import trio

import harness
from harness.testing import Call, Recall, Say, SayOptions, ScriptedAgent, Sleep, Update


def usual_agent(**keywords):
    """Echoes, except for the prompts "hang", "slow", "recall" and "options"."""
    return (
        ScriptedAgent(**keywords)
        .on("hang", Say("so far"), Sleep())
        .on("slow", Say("tick", repeat=math.inf, pause=0.1))
        .on("recall", Recall())
        .on("options", SayOptions())
    )


async def say(client, text, session="s", **options):
    prompt = client.prompt(text).options(**options)
    return (await (prompt.session(session) if session else prompt).call()).content


async def events_of(prompt):
    async with prompt.stream() as turn:
        return [event async for event in turn]


def failure(event):
    assert isinstance(event, harness.Failed)
    return type(event.cause)


def chunk(text, kind="agent_message_chunk", **more):
    return Update({"sessionUpdate": kind, "content": {"type": "text", "text": text}, **more})


def ask_and_go_on(call=None):
    options = [{"optionId": "yes", "name": "Yes", "kind": "allow_once"}]
    params = {"toolCall": call or {"toolCallId": "1"}, "options": options}
    return Call("session/request_permission", params, wait=False)


def methods(agent):
    return [message.get("method", "answer") for message in agent.received]


def answers(agent):
    return [message for message in agent.received if "method" not in message]


def all_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return {task}.union(*map(all_tasks, children))


class Tapped(harness.Runtime):
    """A scripted agent whose wire is recorded, as the client sees it, one list for each process."""

    id = "tapped"

    def __init__(self, agent):
        self.agent = agent
        self.wires = []

    @asynccontextmanager
    async def connect(self, settings):
        async with self.agent.connect(settings) as stream:
            self.wires.append(wire := Wire(settings))
            try:
                yield stream
            finally:
                wire.append(("ended", {}))

    def needs_own_store(self, settings):
        return False

    def tap(self, secrets):
        return self.wires[-1]


class Wire(list):
    def __init__(self, settings):
        self.settings = settings

    def sent(self, line):
        self.append(("sent", json.loads(line)))

    def received(self, line):
        self.append(("received", json.loads(line)))

    def ended(self, error):
        pass
