"""One client's sessions, names and pool, from start to stop."""

import functools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

import trio

from .._acp.seen_ids import SeenIds
from .._util.groups import open_shielded_nursery
from .._values.info import Operation, Statistics
from .conversation import Conversation
from .names import Key, Names, Ref, Row
from .pool import ProcessPool
from .process import AgentProcess
from .services import Services
from .session import Session, State
from .view import ProcessKey, View

_STOP_SECONDS = 6.0  # A backstop: each part bounds its own stop well within this.
_CLOSE_MARGIN_SECONDS = 1.0


class Engine:
    def __init__(self, view: View, names: Names, nursery: trio.Nursery) -> None:
        self.services = Services(nursery)
        self.pool = ProcessPool(self.services, view.settings.pool, view)
        self.named: dict[Key, Session] = {}
        self.closed = False
        self.names = names
        self._runtime = view.runtime
        self._limits = view.settings.pool
        self._sessions: set[Session] = set()  # Throwaway and closing ones too.

    def check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("the client is closed: use it inside its `async with`")

    @trio.lowlevel.enable_ki_protection
    def session(self, key: Key) -> Session:
        """The session for a key. One that is given nothing to do ends at once."""
        if session := self.named.get(key):
            return session
        limits = self._limits
        idle_limit = min(limits.session_ttl, limits.forget_after or limits.session_ttl)
        ids = SeenIds(of_messages=self._runtime.message_ids_are_unique)
        conversation = Conversation(key, self.names, ids, self.is_open)
        session = Session(conversation, self.pool, idle_limit if key.name else 0)
        if key.name:
            self.named[key] = session
        self._sessions.add(session)
        self.services.start_soon(functools.partial(session.run, self._on_closed))
        return session

    async def close_session(self, key: Key, grace: float) -> None:
        if session := self.named.pop(key, None):
            session.close("the session was closed")
        self.names.forget(key)
        await self.names.run(lambda: None)  # To tell the caller if that could not be written.
        if session:
            with trio.move_on_after(grace + _CLOSE_MARGIN_SECONDS):
                await session.closed.wait()

    async def known(self, **equal: str) -> list[Row]:
        """The names with these values in the store, and all that are open here."""
        self.check_open()
        rows = {row.key: row for row in await self.names.rows(**equal)}
        for key, session in self.named.items():
            if ref := session.conversation.ref:
                rows[key] = Row(key, ref, open_elsewhere=False)
        return list(rows.values())

    @asynccontextmanager
    async def visit(
        self, view: View, needs: Operation | None = None, store: str = ""
    ) -> AsyncIterator[AgentProcess]:
        """A started process, for a call that belongs to no session."""
        await trio.lowlevel.checkpoint()
        self.check_open()
        if store:
            view = view.with_own_store(self.names.folder_of(store))
        until = trio.current_time() + view.settings.timeout
        seat = await self.pool.seat(ProcessKey(view), None, until)
        try:
            await seat.process.started()
            if needs:
                seat.process.require(needs)
            yield seat.process
        finally:
            seat.leave(still_open=False)

    def statistics(self) -> Statistics:
        return Statistics(
            processes=sum(process.alive for process in self.pool.processes),
            sessions=len(self._sessions),
            running_turns=sum(session.state is State.RUNNING for session in self._sessions),
            waiting_turns=sum(len(session.queue) for session in self._sessions),
        )

    @trio.lowlevel.enable_ki_protection
    def stop(self) -> None:
        """End every turn and send its cancel. Each process then gets EOF, TERM and KILL."""
        self.closed = True
        for session in list(self._sessions):
            session.close("the client was closed")
        self.pool.close()

    def is_open(self, ref: Ref) -> bool:
        return any(session.conversation.ref == ref for session in self._sessions)

    def _on_closed(self, session: Session) -> None:
        self._sessions.remove(session)
        if self.named.get(key := session.conversation.key) is session:
            del self.named[key]


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_engine(view: View) -> AsyncIterator[Engine]:
    async with AsyncExitStack() as stack:
        runtime, limits, folder = (
            view.runtime.store_key,
            view.settings.pool,
            view.settings.state_dir,
        )
        if folder:
            from .state_dir import open_state_dir

            names = await stack.enter_async_context(open_state_dir(runtime, limits, folder))
        else:
            names = stack.enter_context(closing(Names(runtime, limits)))
        # An outer cancellation would hit readers, writers and actors all at once.
        nursery = await stack.enter_async_context(open_shielded_nursery(_STOP_SECONDS))
        engine = Engine(view, names, nursery)
        stack.callback(engine.stop)
        engine.pool.warm_up()
        yield engine
