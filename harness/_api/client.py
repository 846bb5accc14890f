"""The client, and the block that it lives in."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Unpack

import trio

from .._acp.messages import Initialized
from .._agents import Agent, runtime_for
from .._engine.core import Engine, open_engine
from .._engine.names import Key
from .._engine.view import View
from .._util import checks
from .._values.events import Notice
from .._values.info import HarnessInfo, Session, Statistics
from .._values.keywords import ClientKeywords, SettingsKeywords, ViewKeywords
from .._values.settings import Settings
from .prompt import Prompt
from .sessions import Sessions


class Client:
    """Drives one kind of agent. Get one from `open_client`.

    Any number of tasks may share it. Using it after its block is a `trio.ClosedResourceError`.

    Attributes:
        sessions: Its named sessions and the agent's stored conversations.
        settings: What it was opened with, and what `using` has changed.
        runtime_id: The agent's short name, such as "opencode".
    """

    def __init__(self, engine: Engine, view: View, scope: str = "") -> None:
        self.sessions: Sessions = Sessions(engine, view, scope)
        self.settings: Settings = view.settings
        self.runtime_id: str = view.runtime.id
        self._engine = engine
        self._view = view
        self._scope = scope
        self._blank = Prompt(engine, view, Key(view.workspace, scope, None, None))

    def prompt(self, text: str | None = None) -> Prompt:
        """Begin to describe a turn. `prompt(text)` is short for `prompt().user(text)`."""
        return self._blank if text is None else self._blank.user(text)

    async def open_session(self, name: str, *, principal: str | None = None) -> Session:
        """Open a session without a turn, to see its `configuration`. Raises what a turn would."""
        return await self.sessions._open(name, principal)

    def scoped(self, scope: str) -> "Client":
        """A view of this client with session names of its own, which no other view can reach."""
        part = checks.word(scope, "scope")
        return Client(self._engine, self._view, f"{self._scope}{len(part)}:{part}")

    def using(self, **keywords: Unpack[ViewKeywords]) -> "Client":
        """A view of this client with other settings. It shares the pool, and needs no closing.

        Names belong to their workspace. If a name's next turn comes with other settings, its
        conversation is reopened under them.

        Raises:
            ValueError: A setting is not valid, or is `pool` or `state_dir`.
            UnsupportedOperation: The agent is known to lack what a setting needs.
        """
        for name in keywords.keys() & ClientKeywords.__optional_keys__:
            raise ValueError(f"all views share the client's {name}: give it to open_client")
        view = View(self._view.runtime, checks.evolve(self.settings, keywords, "setting"))
        if keywords.keys() & {"tools", "mcp_auth", "mcp_servers"}:
            view.check_servers()
        return Client(self._engine, view, self._scope)

    def is_alive(self) -> bool:
        """False once the client is closed, or while its agent fails to start. True may be wrong."""
        return not self._engine.closed and self._engine.pool.can_start(self._view)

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
        async with self._engine.visit(self._view) as process:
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
    view = View(runtime_for(agent), settings)
    view.check_servers()
    async with open_engine(view) as engine:
        yield Client(engine, view)
