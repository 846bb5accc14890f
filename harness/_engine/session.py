"""The session actor, and the cancel protocol.

Theory of operation
-------------------

A session has a queue, at most one current turn, and a connection to the agent that nothing else
touches. All that changes its state is in this file.

    DETACHED <--> OPENING <--> READY --> RUNNING --> CANCELLING
       |                         ^          |          |   |
       v                         +----------+----------+   +--> DETACHED
    CLOSED                          the agent finished          (it never did)

The actor, `run`, does all that waits for the agent outside a prompt: opening, changing options,
loading, forking and closing. It does that outside the turn's scope, since a cancelled opening would
leak a session. Prompts need no waiting: `_advance` follows every input, and sends the next one if
all is ready. A turn that needs a further prompt goes back to the front of the queue.

The turn's scope is the truth: a cancel cancels it, the timeout is its deadline, and `output` is
delivered only while it is not cancelled. A scope that nobody has entered never fires, so from the
start a task waits in it: the caller's, or for a stream one of the session's. The grace is the scope
after it. Updates carry no turn id, so a session whose agent is still busy after that must leave its
process for good.

Cancelling a scope only schedules its task, and the reader may run first. So `end` also tells the
agent and answers its open requests, in the same step. Nothing depends on which task runs next.
"""

import enum
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from .._acp.rpc import Request
from .._host.serving import Serving
from .._values import info
from .._values.errors import (
    AgentUnavailable,
    HarnessError,
    LimitExceeded,
    SessionBusy,
    SessionLost,
    TurnCancelled,
)
from .._values.events import Completed, Failed, StopReason
from .connection import Connection
from .conversation import Conversation
from .orders import Order
from .output import Outcome, Output
from .pool import ProcessPool, no_room
from .process import TRANSIENT_PAUSES
from .services import logger
from .turn import Turn

_REPEAT_CANCEL_SECONDS = 1.0
_CLAIM_POLL_SECONDS = 0.1

State = enum.Enum("State", ["DETACHED", "OPENING", "READY", "RUNNING", "CANCELLING", "CLOSED"])


class Session:
    """The methods that are not async are safe to call from any task, the reader included."""

    def __init__(self, conversation: Conversation, pool: ProcessPool, idle_limit: float) -> None:
        self.conversation = conversation
        self.state = State.DETACHED
        self.queue: OrderedDict[Turn | Order, None] = OrderedDict()
        self.closed = trio.Event()
        self._turn: Turn | None = None
        self._serving: Serving | None = None
        self._connection: Connection | None = None
        self._pool = pool
        self._nursery: trio.Nursery | None = None
        self._idle_limit = idle_limit
        self._last_busy = trio.current_time()
        self._sleep = trio.CancelScope()  # The actor's, while it has nothing to do.
        self._wait = trio.CancelScope()  # The actor's, on behalf of the first in the queue.
        self._obstacle: HarnessError | None = None  # What that wait is for.

    # A turn, from its caller to the wire.

    @trio.lowlevel.enable_ki_protection
    async def carry_out(self, request: Turn | Order) -> None:
        """Wait for its end. If this is cancelled, the caller is free at once."""
        self.queue[request] = None
        self._advance()
        try:
            await self._keep_time(request)
        finally:
            self.cancel(request)
            if request is self._turn and isinstance(request, Turn) and self._nursery:
                self._nursery.start_soon(self._wait_out_the_grace, request, name="grace")

    def start(self, turn: Turn) -> None:
        """For a streamed turn, whose caller may be doing anything: a task waits in its place."""
        self.queue[turn] = None
        self._advance()
        if self._nursery:
            self._nursery.start_soon(self._see_through, turn, name="turn")

    def cancel(self, request: Turn | Order, why: str = "the turn was cancelled") -> None:
        if request.outcome is None:
            self.end(request, Failed(TurnCancelled(why)))

    @trio.lowlevel.enable_ki_protection
    def end(self, request: Turn | Order, outcome: Outcome) -> None:
        """The one way for a turn or an order to end. The first caller wins."""
        if request.outcome is not None:
            return
        if request is self._turn:
            assert self._connection
            self._connection.cancel()
            self.state = State.CANCELLING
            self._stop_serving()
        elif request in self.queue:
            if request is next(iter(self.queue)):
                self._wait.cancel()
                self._obstacle = None
            if not (isinstance(request, Order) and request.begun):
                del self.queue[request]
        if type(outcome) is Failed:
            request.scope.cancel()
        request.finish(outcome)
        if request is not self._turn:
            request.release()

    @trio.lowlevel.enable_ki_protection
    async def _see_through(self, turn: Turn) -> None:
        await self._keep_time(turn)
        if turn is self._turn:
            await self._wait_out_the_grace(turn)

    async def _keep_time(self, request: Turn | Order) -> None:
        """Return once it has ended, and end it if its time is up first."""
        with request.scope:
            if request.patience < request.scope.deadline:
                with trio.move_on_at(request.patience):
                    await request.released.wait()
                self._give_up_if_behind(request)
            await request.released.wait()
        if request.outcome is None:
            self._give_up_if_behind(request)
            obstacle = self._obstacle if request in self.queue else None
            self.end(request, Failed(obstacle or request.timed_out()))

    @trio.lowlevel.enable_ki_protection
    async def _wait_out_the_grace(self, turn: Turn) -> None:
        with trio.move_on_after(turn.view.settings.cancel_grace):  # Still busy; output is dropped.
            while turn is self._turn:
                with trio.move_on_after(_REPEAT_CANCEL_SECONDS):
                    await turn.released.wait()
                if turn is self._turn and self._connection:  # The reader may have run first.
                    self._connection.cancel()
        if turn is self._turn:
            self._abandon_process()

    def _give_up_if_behind(self, request: Turn | Order) -> None:
        if request in self.queue and (self._turn or request is not next(iter(self.queue))):
            busy = SessionBusy(f"session {self.name!r} is busy with another turn")
            self.end(request, Failed(busy))

    def _advance(self) -> None:
        """Follows every input. Sends the next prompt if it can, and else rouses the actor."""
        while self.state is State.READY and self.queue and not self._must_leave:
            first = next(iter(self.queue))
            if not (isinstance(first, Turn) and self._prompt(first)):
                break
        if not self._turn:
            due = -math.inf if self.queue or self._must_leave else self._expires_at
            if due < self._sleep.deadline:
                self._sleep.deadline = due

    def _prompt(self, turn: Turn) -> bool:
        """The one place that sends a prompt. False if the session is not ready for this one."""
        connection = self._connection
        if not (connection and connection.suits(turn) and self.conversation.is_saved):
            return False
        try:
            if turn.scope.cancel_called:
                raise turn.timed_out()
            if not connection.prompt(turn.blocks):
                return False
        except Exception as error:
            self._fail(turn, error)
        else:
            del self.queue[turn]
            self.state, self._turn = State.RUNNING, turn
            turn.prompted(connection.id, connection.options)
        return True

    # What the agent says, as the connection reports it.

    @property
    def output(self) -> Output | None:
        """Where the agent's updates go. While this is None they are dropped."""
        turn = self._turn
        return turn.output if turn and not turn.scope.cancel_called else None

    @property
    def running_turn(self) -> Serving | None:
        turn, connection = self._turn, self._connection
        if not (self.output and turn and connection and self._nursery):
            return None
        if not self._serving:
            host, ids = connection.host(turn), connection.updates.ids
            self._serving = Serving(host, turn.output, ids, self._nursery, turn.context)
        return self._serving

    @property
    def was_refused(self) -> bool:
        return self._turn is not None and self._turn.was_refused

    def on_request(self, request: Request) -> None:
        try:
            if (serving := self.running_turn) and serving.serve(request):
                return
        except LimitExceeded as error:
            self.on_failure(error)
        request.cancel()

    def on_failure(self, error: HarnessError) -> None:
        if self._turn:
            self.end(self._turn, Failed(error))

    def on_finished(self, outcome: Outcome) -> None:
        """The agent has answered the prompt, and said all that goes with it."""
        turn, connection = self._turn, self._connection
        assert turn and connection  # noqa: PT018
        self.state, self._turn, self._last_busy = State.READY, None, trio.current_time()
        self._stop_serving()
        # Not at once: text behind the answer, in the same read, would join the next turn.
        connection.process.after_read(self._advance)
        if turn.outcome is not None:
            connection.end_commands(turn.output)
            turn.release(after_cancel=True)
        elif turn.scope.cancel_called:
            self.end(turn, Failed(turn.timed_out()))
        elif isinstance(outcome, Completed):
            self.conversation.note_finished_turn()
            if verdict := turn.review(outcome, connection.process.view.secrets):
                self.end(turn, verdict)
            elif turn.outcome is None:
                self.queue[turn] = None
                return self.queue.move_to_end(turn, last=False)
        else:
            self.end(turn, outcome)
        self._pool.rebalance()

    def wake(self) -> None:
        """The session's process has ended, or its seat is wanted."""
        self._sleep.deadline = -math.inf

    def _stop_serving(self) -> None:
        if self._serving:
            self._serving.stop()
            self._serving = None

    def _abandon_process(self) -> None:
        """Leave without waiting for anything, and let no other session begin there."""
        turn, connection = self._turn, self._connection
        self.describe()
        self.state, self._turn, self._connection = State.DETACHED, None, None
        self._last_busy = trio.current_time()
        if connection:
            connection.process.retire()
            connection.close()
        if turn:
            turn.release(after_cancel=True)
        self._advance()

    def _fail(self, request: Turn | Order, error: Exception) -> None:
        if not isinstance(error, HarnessError):  # From a runtime's own code, as a rule.
            view = self._connection.process.view if self._connection else request.view
            error = AgentUnavailable(f"the turn could not go on: {view.secrets(repr(error))}")
            logger.error("%s", error)
        self.end(request, Failed(error))

    # The actor.

    def close(self, why: str) -> None:
        """End every turn now. The actor sees the running one through, and then stops."""
        self._idle_limit = 0
        for request in [*self.queue, *filter(None, [self._turn])]:
            self.cancel(request, why)
        self._advance()

    async def run(self, on_closed: Callable[["Session"], None]) -> None:
        # Callbacks run in this nursery, not under a turn's scope, where a slow one would hold it.
        async with trio.open_nursery() as self._nursery:
            for request in self.queue:
                if isinstance(request, Turn) and request.output.text is None:  # As in `start`.
                    self._nursery.start_soon(self._see_through, request, name="turn")
            try:
                await self._work()
            finally:
                if self._connection:
                    self._abandon_process()
                self.conversation.release(idle_for=trio.current_time() - self._last_busy)
                self.state = State.CLOSED
                on_closed(self)
                self.closed.set()
                self._nursery.cancel_scope.cancel()

    async def _work(self) -> None:
        while True:
            expired = not self.queue and trio.current_time() >= self._expires_at
            if self._turn or not (self.queue or expired or self._must_leave):
                with trio.move_on_at(math.inf if self._turn else self._expires_at) as self._sleep:
                    await trio.sleep_forever()
                continue
            self.state = State.OPENING
            if self._connection and (expired or self._must_leave):
                await self._detach()
            elif self.queue:
                await self._start(next(iter(self.queue)))
                self._last_busy = trio.current_time()
            else:
                return
            if not self._turn:
                self.state = State.READY if self._connection else State.DETACHED
                self._pool.rebalance()

    async def _start(self, request: Turn | Order) -> None:
        try:
            if isinstance(request, Order):
                return await self._obey(request)
            connection = await self._prepare(request)
            if request.outcome is None:
                await self.conversation.save()
            # An agent may change its mode at any time. The turn then stays first in the queue.
            if (
                request.outcome is None
                and not self._prompt(request)
                and not connection.process.alive
            ):
                raise await connection.process.ended()
        except Exception as error:
            self._fail(request, error)

    async def _obey(self, order: Order) -> None:
        order.begin()
        try:
            connection = await self._prepare(order)
            forks = order.forks and order.outcome is None
            forked = await self.conversation.fork(connection) if forks else None
        finally:
            del self.queue[order]
        order.report(self.describe(), forked)
        self.end(order, Completed(StopReason.END_TURN))

    async def _prepare(self, request: Turn | Order) -> Connection:
        """Open the conversation under the request's settings and options."""
        conversation = self.conversation
        while not await conversation.claim():
            busy = SessionBusy(f"session {self.name!r} is open in another program")
            with self._waiting_for(request, busy, request.patience):
                await trio.sleep(_CLAIM_POLL_SECONDS)
        if isinstance(request, Order) and request.adopts:
            if self._connection and request.operation:  # Before anything is given up for it.
                self._connection.process.require(request.operation)
            with conversation.adopting(request.adopts):
                await self._detach()
                await conversation.save(adopted=True)
                connection = await self._attach(request)
        elif self._connection and self._connection.is_for(conversation.process_key(request)):
            connection = self._connection
        else:
            if self._connection:
                self._connection.check_movable()
            await self._detach()
            connection = await self._attach(request)
        await connection.options.apply(request.selection, connection.request)
        return connection

    async def _attach(self, request: Turn | Order) -> Connection:
        await self.conversation.move_if_need_be(request.view)
        key = self.conversation.process_key(request)
        pauses = iter(TRANSIENT_PAUSES)
        while not self._connection:
            with self._waiting_for(request, no_room()):
                seat = await self._pool.seat(key, self, request.patience)
            try:
                order = request if isinstance(request, Order) and request.adopts else None
                self._connection = await self.conversation.attach(seat, self, order)
            except HarnessError as error:
                # A loss is told once, so it waits for a turn that is there to hear it.
                if isinstance(error, SessionLost) and request.outcome is None:
                    self.conversation.start_afresh()
                if not (key.view.runtime.is_transient(error) and (pause := next(pauses, 0))):
                    raise
                with self._waiting_for(request, error):
                    await trio.sleep(pause)
        return self._connection

    @contextmanager
    def _waiting_for(
        self, request: Turn | Order, obstacle: HarnessError, until: float = math.inf
    ) -> Iterator[None]:
        """A wait that leaks nothing if it is cut short, as it is when its request ends."""
        if request.outcome is None:
            self._obstacle = obstacle
            try:
                with trio.move_on_at(until) as self._wait:
                    yield
                    return
            finally:
                self._obstacle = None
        raise obstacle from None

    async def _detach(self) -> None:
        """Close the session on its process, and give up the seat."""
        self.describe()
        connection, self._connection = self._connection, None
        if connection:
            await connection.aclose()

    # What others may know.

    @property
    def name(self) -> str | None:
        return self.conversation.key.name

    @property
    def principal(self) -> str | None:
        return self.conversation.key.principal

    @property
    def has_context(self) -> bool:
        return self.conversation.has_context

    @property
    def idle_since(self) -> float | None:
        return self._last_busy if self.state is State.READY else None

    def describe(self) -> info.Session | None:
        return self.conversation.describe(self._connection)

    @property
    def _must_leave(self) -> bool:
        return self._connection is not None and self._connection.must_leave

    @property
    def _expires_at(self) -> float:
        return self._last_busy + self._idle_limit if self.conversation.ref else -math.inf
