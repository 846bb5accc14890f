"""agent-client-protocol, the official SDK, on asyncio.

Events are taken in its callback, with no queue behind it. After a cancel, the next turn waits for
the cancelled prompt's answer, as ACP requires.
"""

import asyncio
from contextlib import asynccontextmanager, suppress
from time import monotonic

import acp
from acp.schema import TextContentBlock

from . import AGENT, TIMEOUT


class Sdk:
    def __init__(self):
        self.session = None
        self.texts = []
        self.wanted = 0
        self.enough = asyncio.Event()
        self.cancelled = None

    async def session_update(self, session_id, update, **_):
        if session_id == self.session:
            self.texts.append(getattr(getattr(update, "content", None), "text", ""))
            if len(self.texts) == self.wanted:
                self.enough.set()

    async def new_session(self):
        return (await self.agent.new_session(cwd="/", mcp_servers=[])).session_id

    def prompt(self, text, session=None):
        return self.agent.prompt(
            session_id=session or self.session, prompt=[TextContentBlock(type="text", text=text)]
        )

    def expect(self, events):
        self.texts, self.wanted = [], events
        self.enough.clear()

    async def call(self, text):
        if self.cancelled:
            await self.cancelled
            self.cancelled = None
        self.expect(0)
        await self.prompt(text)
        return "".join(self.texts)

    async def count(self, text):
        self.expect(0)
        await self.prompt(text)
        return len(self.texts)

    async def leave(self, text, events):
        self.expect(events)
        self.cancelled = asyncio.create_task(self.prompt(text))
        await self.enough.wait()
        began = monotonic()
        await self.agent.cancel(session_id=self.session)
        return began, monotonic(), self.texts[0]

    async def hold(self):
        # Shielded, or the prompt's answer could not be waited for.
        self.cancelled = asyncio.create_task(self.prompt("hold"))
        try:
            await asyncio.shield(self.cancelled)
        except asyncio.CancelledError:
            await self.agent.cancel(session_id=self.session)
            self.freed = monotonic()
            raise

    async def cancel_from_outside(self):
        self.expect(1)
        task = asyncio.create_task(self.hold())
        await self.enough.wait()
        began = monotonic()
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return began, self.freed, ""

    async def time_out(self):
        began = monotonic() + TIMEOUT
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                await self.hold()
        return began, monotonic(), ""

    @asynccontextmanager
    async def busy(self, sessions):
        others = [await self.new_session() for _ in range(sessions)]
        turns = [asyncio.create_task(self.prompt("trickle", other)) for other in others]
        await asyncio.sleep(0.1)
        yield
        for other in others:
            await self.agent.cancel(session_id=other)
        await asyncio.gather(*turns)


def run(scenarios):
    async def main():
        side = Sdk()
        async with acp.spawn_agent_process(side, *AGENT) as (side.agent, _):
            await side.agent.initialize(protocol_version=1)
            side.session = await side.new_session()
            return await scenarios(side)

    return asyncio.run(main())
