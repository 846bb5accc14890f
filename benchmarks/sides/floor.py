"""A blocking loop with no library but the JSON codec: what the pipes and the agent cost."""

import itertools
import os
import subprocess
from time import monotonic

import orjson

from . import AGENT


class Floor:
    def __init__(self, process):
        self.process = process
        self.ids = itertools.count(1)
        self.cancelled = False
        self.send("session/new", {}, id=0)
        self.session = orjson.loads(process.stdout.readline())["result"]["sessionId"]

    def send(self, method, params, **id):
        message = {"jsonrpc": "2.0", "method": method, "params": params, **id}
        os.write(self.process.stdin.fileno(), orjson.dumps(message) + b"\n")

    def updates(self):
        for line in self.process.stdout:
            if "id" in (message := orjson.loads(line)):
                return
            yield message["params"]["update"]

    def prompt(self, text):
        if self.cancelled:
            self.cancelled = sum(0 for _ in self.updates())
        params = {"sessionId": self.session, "prompt": [{"type": "text", "text": text}]}
        self.send("session/prompt", params, id=next(self.ids))
        return self.updates()

    async def call(self, text):
        return "".join(update["content"]["text"] for update in self.prompt(text))

    async def count(self, text):
        return sum(1 for _ in self.prompt(text))

    async def leave(self, text, events):
        first, *_ = itertools.islice(self.prompt(text), events)
        began = monotonic()
        self.send("session/cancel", {"sessionId": self.session})
        self.cancelled = True
        return began, monotonic(), first["content"]["text"]


def run(scenarios):
    with subprocess.Popen(AGENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            scenarios(Floor(process)).send(None)  # It never waits, so it needs no event loop.
        except StopIteration as done:
            return done.value
