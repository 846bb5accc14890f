"""A session's conversation, and how it is attached to a process. Only its actor calls this."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from .._acp import messages
from .._util.aliases import Json
from .._values.errors import (
    AgentError,
    AgentUnavailable,
    AtCapacity,
    AuthRequired,
    ConnectionLost,
    HarnessError,
    SessionBusy,
    SessionLost,
    UnsupportedOperation,
)
from .._values.events import Completed, StopReason
from .._values.info import Operation, Session
from .connection import AgentConnection
from .errand import Errand
from .names import Key, StoredName
from .options import Negotiator
from .pool import ProcessPool
from .seen_ids import SeenIds
from .services import Services
from .turn import TurnState

if TYPE_CHECKING:
    from .store import Store

_REATTACH_TRIES = 3  # Where the agent dies or hangs on a reattach, and does not refuse it.
_TRANSIENT_PAUSES = (0.1, 0.4, 1.0, 2.0)


class Conversation:
    wake_actor: Callable[[], None]
    send_next: Callable[[], None]
    connection: AgentConnection | None = None
    id: str | None = None
    info: Session | None = None  # As of the last time that it was attached.
    has_context = False  # Whether it has had a finished turn.

    _lost: SessionLost | None = None  # Not yet told to anyone.
    _failed_reattaches = 0

    def __init__(
        self,
        services: Services,
        pool: ProcessPool,
        store: "Store | None",
        key: Key,
        is_held: Callable[[str, "Conversation"], bool],
    ) -> None:
        self.name, self.principal = key.name, key.principal
        self._services = services
        self._pool = pool
        self._stored = StoredName(store, key) if store and key.name else None
        self._is_held = is_held
        self._originals: dict[str, str] = {}
        self._standing: Json = {}  # What every call that opens the session carries.
        self.seen_ids = SeenIds()
        self._idle_since = trio.current_time()

    @property
    def running_turn(self) -> TurnState | None:
        return self.connection.updates.turn if self.connection else None

    @property
    def expires_at(self) -> float:
        if self.name and (self.id or self._lost):
            return self._idle_since + self._services.settings.pool.session_ttl
        return -math.inf

    def ready_for(self, turn: TurnState) -> AgentConnection | None:
        """The connection, if the turn's prompt can go out with no need to `prepare`."""
        connection = self.connection
        if not connection or connection.options.settled != turn.selection or connection.must_leave:
            return None
        recorded = not self._stored or self._stored.conversation == self.id
        return connection if turn.blocks and recorded else None

    def describe(self) -> Session | None:
        if self.name and self.id and (connection := self.connection):
            title, usage = connection.updates.title, connection.updates.usage
            self.info = Session(
                self.name,
                self.principal,
                self.id,
                connection.options.configuration,
                title or (self.info.title if self.info else None),
                *((usage.context_used, usage.context_size) if usage else ()),
            )
        return self.info if self.id else None

    def went_idle(self) -> None:
        self._idle_since = trio.current_time()
        if (connection := self.connection) and not connection.prompted:
            connection.idle_since = self._idle_since
            self._pool.rebalance()

    async def prepare(self, turn: TurnState) -> AgentConnection | None:
        """Make the session ready for a turn's prompt. None if there is no prompt to send."""
        if self.connection and self.connection.own_model != self._own_model(turn):
            await self.detach()
        if self.connection:
            self.connection.idle_since = None
        if self._stored and not self._stored.held:
            await self._stored.hold(turn)
            if not self._stored.held:
                return None
            self.id = self._stored.conversation
            self.has_context = bool(self.id)
        if isinstance(turn, Errand) and turn.id:
            await self._adopt(turn, turn.id)
        elif not self.connection and not self._lost:
            await self._attach(turn)
        if self._lost and turn.outcome is None:
            # Told once, and only to a turn that is still there to hear it.
            lost, self._lost = self._lost, None
            turn.fail(lost)
            await self._record()
        if not (connection := self.connection):
            return None
        if turn.outcome is None and turn.blocks:
            await self._record()
        await connection.options.apply(turn.selection, connection.request)
        if isinstance(turn, Errand):
            await self._finish(turn, connection)
        return connection

    async def detach(self) -> None:
        """Close the session on its process, and give up the seat."""
        connection, closed = self.connection, trio.Event()
        if connection and self._send_close(connection, closed.set):
            self.abandon()
            with trio.move_on_after(self._services.settings.cancel_grace):
                await closed.wait()
            if not closed.is_set():
                connection.process.retire()  # It may still hold the session.
        self.abandon()

    def poison(self) -> None:
        """Leave a process that will not answer a prompt, without waiting for anything."""
        assert self.connection
        self.connection.process.retire()
        self._send_close(self.connection, lambda: None)
        self.abandon()

    def abandon(self) -> None:
        self.describe()
        connection, self.connection = self.connection, None
        if connection:
            self._unseat(connection)

    async def end(self, *, forget: bool) -> None:
        await self.detach()
        if self._stored:
            # A conversation whose loss nobody has heard of stays, for a later program to report.
            await self._stored.release(forget=forget and bool(self.id))

    async def _record(self, *, adopted: bool = False) -> None:
        if self._stored:
            await self._stored.record(self.id, adopted=adopted)

    async def _attach(self, turn: TurnState, operation: Operation | None = None) -> None:
        for pause in _TRANSIENT_PAUSES:
            try:
                return await self._attach_once(turn, operation)
            except HarnessError as error:
                if not self._services.runtime.is_transient(error):
                    raise
            with turn.bind(trio.CancelScope()):
                await trio.sleep(pause)
            if turn.outcome:
                return
        await self._attach_once(turn, operation)

    async def _attach_once(self, turn: TurnState, operation: Operation | None) -> None:
        services = self._services
        connection = AgentConnection(services, self, Negotiator(services, self._originals))
        connection.own_model = self._own_model(turn)
        turn.obstacle = AtCapacity("the pool has no room for another session: see `Pool`")
        try:
            with turn.bind(trio.move_on_at(turn.patience)):
                await self._pool.seat(connection)
            if not connection.seated:
                return turn.fail(turn.obstacle)
            turn.obstacle = None
            capabilities = await connection.process.started()
            if operation:
                require(services, capabilities, operation)
            services.runtime.before_open(services.settings, connection.version)
            self._standing = _system_prompt(services, capabilities)
            self._standing["mcpServers"] = await services.mcp.acquire(self, capabilities)
            if operation:
                replay_to = turn if operation is Operation.LOAD else None
                await connection.open(operation, self._params(sessionId=self.id), replay_to)
            elif self.id:
                await self._reattach(connection, capabilities)
            if not connection.id and not self._lost:
                await connection.open("session/new", self._params())
                self.id, self.info = connection.id, None
        finally:
            if connection.id:
                self.connection = connection
            elif connection.seated:
                self._unseat(connection)
        if self.connection:
            await self._set_up(connection)

    async def _set_up(self, connection: AgentConnection) -> None:
        try:
            await connection.set_up()
        except Exception:
            await self.detach()
            self.id = self.id if self.has_context else None
            raise

    def _own_model(self, turn: TurnState) -> str | None:
        settings, (_, model, _) = self._services.settings, turn.selection
        differs = model and model != settings.model
        relaunch = differs and self._services.runtime.needs_relaunch_for_model(settings)
        return model if relaunch else None

    async def _reattach(self, connection: AgentConnection, offered: messages.Capabilities) -> None:
        why = f"{self._services.runtime.id} can neither resume nor load a session"
        for operation in filter(offered.offers, (Operation.RESUME, Operation.LOAD)):
            try:
                await connection.open(operation, self._params(sessionId=self.id))
            except AuthRequired:
                raise
            except (AgentError, AgentUnavailable, ConnectionLost) as error:
                if self._services.runtime.is_transient(error):
                    raise
                why = f"{operation} failed: {error}"
                if not isinstance(error, AgentError):
                    # A process that others were using may have died of anything.
                    died = isinstance(error, ConnectionLost)
                    self._failed_reattaches += not died or connection.process.last_calls == 1
                    if self._failed_reattaches < _REATTACH_TRIES:
                        raise
                    break
            else:
                self._failed_reattaches = 0
                return
        if self.has_context:
            self._lost = SessionLost(f"the conversation of session {self.name!r} is lost: {why}")
        self.id, self.has_context, self._failed_reattaches = None, False, 0
        self._originals.clear()

    async def _adopt(self, errand: Errand, id: str) -> None:
        """Put a stored conversation under this name."""
        if self.id not in (None, id) and self.has_context:
            raise SessionBusy(f"session {self.name!r} holds another conversation: close it first")
        if self._is_held(id, self):
            raise SessionBusy(f"conversation {id!r} is open under another name: close that first")
        if self.connection and errand.operation:  # Before anything is given up for it.
            require(self._services, self.connection.offered, errand.operation)
        had_context, self.id = self.has_context, id
        try:
            await self.detach()
            await self._record(adopted=True)
            self.has_context = True
            await self._attach(errand, errand.operation)
        finally:
            if self.connection:
                self._lost = None
            elif not had_context:
                self.id, self.has_context = None, False
                await self._record()

    async def _finish(self, errand: Errand, connection: AgentConnection) -> None:
        if errand.operation is Operation.FORK and errand.outcome is None:
            require(self._services, connection.offered, Operation.FORK)
            result = await connection.request(Operation.FORK, self._params())
            if not (id := messages.read(result, messages.SessionState).session_id):
                raise AgentError("the agent answered session/fork without a session id")
            errand.forked_id = id
            # Its own actor opens it afresh, wherever the pool seats it.
            if connection.offered.offers(Operation.CLOSE):
                await connection.process.request(Operation.CLOSE.value, {"sessionId": id})
        if session := self.describe():
            errand.session = session
        errand.settle(Completed(StopReason.END_TURN))

    def _params(self, **more: object) -> Json:
        services = self._services
        params = {"cwd": services.workspace, **self._standing, **more}
        return services.runtime.session_params(services.settings, params)

    def _send_close(self, connection: AgentConnection, on_answer: Callable[[], None]) -> bool:
        if connection.offered.offers(Operation.CLOSE):
            with suppress(HarnessError):
                params = {"sessionId": connection.id}
                connection.process.peer.call(Operation.CLOSE, params, lambda _: on_answer())
                return True
        return False

    def _unseat(self, connection: AgentConnection) -> None:
        connection.hang_up()
        self._services.mcp.release(self)
        self._pool.leave(connection)


def _system_prompt(services: Services, offered: messages.Capabilities) -> Json:
    text = services.settings.system_prompt
    if not text or services.runtime.delivers_system_prompt:
        return {}
    if not offered.offers("systemPrompt"):
        message = f"{services.runtime.id} takes no system_prompt: its session/new has no such field"
        raise UnsupportedOperation(message, "session/new")
    return {"systemPrompt": {"mode": "append", "content": [{"type": "text", "text": text}]}}


def require(services: Services, offered: messages.Capabilities, operation: Operation) -> None:
    if not offered.offers(operation):
        message = f"{services.runtime.id} does not offer {operation}"
        raise UnsupportedOperation(message, operation.value)
