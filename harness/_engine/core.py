"""One client's sessions and pool, from start to stop."""

import functools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import trio

from .._agents.base import Runtime
from .._util.groups import open_service_nursery
from .._values.info import Statistics
from .._values.settings import Settings
from .conversation import Conversation
from .names import Key
from .pool import ProcessPool
from .services import Services
from .session import SessionActor
from .turn import TurnState

if TYPE_CHECKING:
    from .store import Store

_STOP_SECONDS = 6.0  # A backstop: each part bounds its own stop well within this.
_CLOSE_MARGIN_SECONDS = 1.0


class Engine:
    def __init__(self, services: Services, store: "Store | None") -> None:
        self.services = services
        self.store = store
        self.pool = ProcessPool(services)
        self.named: dict[Key, SessionActor] = {}
        self.closed = False
        self._actors: set[SessionActor] = set()  # Throwaway and closing ones too.

    def check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("the client is closed: use it inside its `async with`")

    @trio.lowlevel.enable_ki_protection
    def submit(self, key: Key, turn: TurnState) -> None:
        (self.named.get(key) or self._new_actor(key)).submit(turn)

    def is_held(self, conversation_id: str, asking: Conversation) -> bool:
        """Whether another session has a conversation, even one that is closing."""
        others = (actor.conversation for actor in self._actors if actor.conversation is not asking)
        return any(other.id == conversation_id for other in others)

    async def close_session(self, key: Key) -> None:
        if actor := self.named.get(key):
            actor.close("the session was closed", forget=True)
        if self.store:
            await self.store.forget(key)  # At once, ahead of the name's next claim.
        else:
            await trio.lowlevel.checkpoint()
        if actor:
            with trio.move_on_after(self.services.settings.cancel_grace + _CLOSE_MARGIN_SECONDS):
                await actor.done.wait()

    def statistics(self) -> Statistics:
        return Statistics(
            processes=len(self.pool.processes),
            sessions=len(self._actors),
            running_turns=sum(bool(actor.conversation.running_turn) for actor in self._actors),
            waiting_turns=sum(len(actor.line.turns) for actor in self._actors),
        )

    @trio.lowlevel.enable_ki_protection
    def stop(self) -> None:
        """Settle every turn and send its cancel. Each process then gets EOF, TERM and KILL."""
        self.closed = True
        for actor in list(self._actors):
            actor.close("the client was closed", forget=False)
        self.pool.close()
        self.services.mcp.close()

    def _new_actor(self, key: Key) -> SessionActor:
        conversation = Conversation(self.services, self.pool, self.store, key, self.is_held)
        actor = SessionActor(self.services, conversation, functools.partial(self._free_name, key))
        if key.name:
            self.named[key] = actor
        self._actors.add(actor)
        on_done = functools.partial(self._actors.discard, actor)
        self.services.start_soon(functools.partial(actor.run, on_done))
        return actor

    def _free_name(self, key: Key) -> None:
        self.named.pop(key, None)


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_engine(runtime: Runtime, settings: Settings) -> AsyncIterator[Engine]:
    # An outer cancellation would hit readers, writers and actors all at once. They are shielded
    # from it, and stopped in order when the block ends.
    shield = trio.CancelScope(shield=True)
    stopped = trio.Event()
    # Not `nursery.start`, which waits for ever on a shielded task if it is cancelled.
    hand_over, handed_over = trio.open_memory_channel[trio.Nursery](1)

    @trio.lowlevel.enable_ki_protection
    async def keep_nursery() -> None:
        with shield:
            async with trio.open_nursery() as nursery:
                hand_over.send_nowait(nursery)
                await stopped.wait()

    async with AsyncExitStack() as stack:
        store = None
        if settings.state_dir:
            from .store import open_store

            store = await stack.enter_async_context(open_store(runtime.store_key, settings))
        outer = await stack.enter_async_context(open_service_nursery())
        outer.start_soon(keep_nursery)
        try:
            engine = Engine(Services(runtime, settings, await handed_over.receive()), store)
            try:
                engine.pool.warm_up()
                yield engine
            finally:
                engine.stop()
        finally:
            stopped.set()
            shield.relative_deadline = _STOP_SECONDS
