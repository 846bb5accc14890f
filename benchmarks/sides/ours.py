"""trio-acp-harness, through its public API and with its default settings."""

from contextlib import asynccontextmanager, suppress
from time import monotonic

import trio

import harness

from . import AGENT, TIMEOUT


class Ours:
    def __init__(self, client):
        self.client = client

    async def call(self, text):
        return (await self.client.prompt(text).session("s").call()).content

    async def count(self, text):
        count = 0
        async with self.client.prompt(text).session("s").stream() as turn:
            async for event in turn:
                count += not event.terminal
        return count

    async def leave(self, text, events):
        async with self.client.prompt(text).session("s").stream() as turn:
            first = await anext(turn)
            for _ in range(events - 1):
                await anext(turn)
            began = monotonic()
        return began, monotonic(), first.text

    async def cancel_from_outside(self):
        scope, streaming, freed = trio.CancelScope(), trio.Event(), []

        async def hold():
            with scope:
                async with self.client.prompt("hold").session("s").stream() as turn:
                    async for _ in turn:
                        streaming.set()
            freed.append(monotonic())

        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold)
            await streaming.wait()
            began = monotonic()
            scope.cancel()
        return began, freed[0], ""

    async def time_out(self):
        prompt = self.client.prompt("hold").session("s").options(timeout=TIMEOUT)
        began = monotonic() + TIMEOUT
        with suppress(harness.TurnTimeout):
            await prompt.call()
        return began, monotonic(), ""

    @asynccontextmanager
    async def busy(self, sessions):
        async def trickle(name, task_status):
            async with self.client.prompt("trickle").session(name).stream() as turn:
                await anext(turn)
                task_status.started()
                async for _ in turn:
                    pass

        async with trio.open_nursery() as nursery:
            for number in range(sessions):
                await nursery.start(trickle, f"other-{number}")
            yield
            nursery.cancel_scope.cancel()


def run(scenarios):
    async def main():
        # One process for all sessions, as the other sides have.
        async with harness.open_client(
            AGENT, pool=harness.Pool(sessions_per_process=200)
        ) as client:
            return await scenarios(Ours(client))

    return trio.run(main)
