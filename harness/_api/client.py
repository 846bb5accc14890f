"""The client, and the block that it lives in."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Unpack

import trio

from .._acp.messages import Initialized
from .._agents import Agent, runtime_for
from .._engine.core import Engine, open_engine
from .._engine.names import Key
from .._util import checks
from .._values.events import Notice
from .._values.info import HarnessInfo, Session, Statistics
from .._values.keywords import SettingsKeywords
from .._values.settings import Settings
from .prompt import Prompt
from .sessions import Sessions, borrow


class Client:
    """Drives one kind of agent in one workspace. Get one from `open_client`.

    Any number of tasks may share it. Using it after its block is a `trio.ClosedResourceError`.

    Attributes:
        sessions: Its named sessions and the agent's stored conversations.
        settings: What it was opened with.
        runtime_id: The agent's short name, such as "opencode".
    """

    def __init__(self, engine: Engine, scope: str = "") -> None:
        self.sessions: Sessions = Sessions(engine, scope)
        self.settings: Settings = engine.services.settings
        self.runtime_id: str = engine.services.runtime.id
        self._engine = engine
        self._scope = scope
        self._blank = Prompt(engine, Key(scope, None, None))

    def prompt(self, text: str | None = None) -> Prompt:
        """Begin to describe a turn. `prompt(text)` is short for `prompt().user(text)`."""
        return self._blank if text is None else self._blank.user(text)

    async def open_session(self, name: str, *, principal: str | None = None) -> Session:
        """Open a session without a turn, to see its `configuration`. Raises what a turn would."""
        return (await self.sessions._run(name, principal, None)).session

    def scoped(self, scope: str) -> "Client":
        """A view of this client with session names of its own, which no other view can reach."""
        part = checks.word(scope, "scope")
        return Client(self._engine, f"{self._scope}{len(part)}:{part}")

    def is_alive(self) -> bool:
        """False once the client is closed, or while its agent fails to start. True may be wrong."""
        pool = self._engine.pool
        running = any(process.info for process in pool.processes)
        return not self._engine.closed and (running or not pool.failed_starts)

    def notices(self) -> list[Notice]:
        """The latest 200 things that the agent reported outside its answers, oldest first."""
        return list(self._engine.services.notices)

    def statistics(self) -> Statistics:
        """How many processes, sessions, running turns and waiting turns there are now."""
        return self._engine.statistics()

    async def harness_info(self) -> HarnessInfo | None:
        """What the agent calls itself, if it says. This starts it if none is running."""
        return (await self._initialized()).agent_info

    async def protocol_version(self) -> int:
        """The ACP version in use. This starts the agent if none is running."""
        return (await self._initialized()).protocol_version or 0

    async def _initialized(self) -> Initialized:
        async with borrow(self._engine) as process:
            assert process.info
            return process.info


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_client(
    agent: Agent, settings: Settings | None = None, **keywords: Unpack[SettingsKeywords]
) -> AsyncIterator[Client]:
    """Open a client for an agent. No process starts until something needs one.

    However the block is left, its turns fail with `TurnCancelled`, and no task, descriptor or
    descendant process remains. That takes at most a few seconds, even when it is cancelled. An
    exception from the block comes out as itself.

    Args:
        agent: A name such as "opencode", a command as a list, or a `Runtime`.
        settings: The settings. Keywords override its fields.

    Raises:
        ValueError: The agent or a setting is not valid.
        UnsupportedOperation: The agent is known to lack what a setting needs.
    """
    if not isinstance(settings, Settings | None):
        raise ValueError(f"settings must be a Settings, not {type(settings).__name__}")
    settings = settings or Settings(workspace=keywords.get("workspace", "."))
    settings = checks.evolve(settings, keywords, "setting")
    runtime = runtime_for(agent)
    runtime.check(settings)
    async with open_engine(runtime, settings) as engine:
        yield Client(engine)
