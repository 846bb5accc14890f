"""The session actor, and the cancel protocol.

Theory of operation
-------------------

A session runs one turn at a time, in order of arrival. A turn is in one of three states:

    in line  ->  prompted  ->  released
       |                          ^
       +--------------------------+     (it ended first, and nothing was sent)

Whoever ends a turn (the caller, its deadline, the agent's answer, the agent's death) calls
`TurnState.settle`, and the first call wins. That one synchronous function frees the caller, stops
delivery, sends `session/cancel` if the prompt is unanswered, and cancels the scopes of the agent's
requests. So the caller never waits for this actor, and nothing depends on which task runs next.

The actor keeps the time. It waits for the answer inside the turn's scope, and then inside the
grace, while output goes nowhere. Updates carry no turn id, so a prompt that is still unanswered
after that poisons the session on its process, and the actor leaves that process for good.

A turn's deadline never cancels the opening of a session, which would leak it: opening happens
outside the turn's scope, while the `Line` keeps the turn's time.
"""

from collections.abc import Callable

import trio

from .._values.errors import AgentUnavailable, HarnessError, SessionBusy
from .connection import AgentConnection
from .conversation import Conversation
from .errand import Errand
from .line import Line
from .services import Services, logger
from .turn import TurnState


class SessionActor:
    def __init__(
        self, services: Services, conversation: Conversation, on_close: Callable[[], None]
    ) -> None:
        self.conversation = conversation
        self.line = Line(self._obstacle)
        self.done = trio.Event()
        self._services = services
        self._on_close = on_close
        self._closed = False
        self._forget = False
        self._wakeup = trio.Event()
        self._preparing: TurnState | None = None
        self._sent: tuple[AgentConnection, TurnState] | None = None  # Not yet seen through.
        conversation.wake_actor, conversation.send_next = self._wake, self._send_next

    def submit(self, turn: TurnState) -> None:
        # With nothing to open or change, the prompt goes out from here and the actor catches up.
        if self._preparing or self._is_behind(turn) or not self._send_at_once(turn):
            self.line.join(turn)
        self._wake()

    def close(self, why: str, *, forget: bool) -> None:
        """End every turn now. The actor sees the running one through, and then stops."""
        if not self._closed:
            self._closed, self._forget = True, forget
            self._on_close()
        for turn in list(self.line.turns):
            turn.cancel(why)
        if (connection := self.conversation.connection) and connection.prompted:
            connection.prompted.cancel(why)
        self._wake()

    async def run(self, on_done: Callable[[], None]) -> None:
        conversation = self.conversation
        # The agent's requests are served in this nursery, and not under the turn's scope, so that
        # a slow callback cannot hold a turn past its end.
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self.line.keep_time, self._wake)
            try:
                while True:
                    sent, self._sent = self._sent, None
                    if sent:
                        await self._see_through(*sent)
                    elif self._closed:
                        break
                    elif conversation.connection and conversation.connection.must_leave:
                        await conversation.detach()
                    elif self.line.turns:
                        await self._start(next(iter(self.line.turns)))
                    elif trio.current_time() >= conversation.expires_at:
                        self.close("the session expired", forget=True)
                    else:
                        self.line.ring_by(conversation.expires_at)
                        self._wakeup = trio.Event()
                        await self._wakeup.wait()
                await conversation.end(forget=self._forget)
            finally:
                conversation.abandon()
                on_done()
                self.done.set()
                self._nursery.cancel_scope.cancel()

    async def _see_through(self, connection: AgentConnection, turn: TurnState) -> None:
        with turn.scope:  # Until its deadline, which an early end moves to the cancel's repeat.
            await turn.released.wait()
        turn.expire()
        if connection.prompted is turn:
            with trio.move_on_at(turn.grace_ends_at):  # Still busy, and output goes nowhere.
                while connection.prompted is turn:
                    with trio.move_on_at(connection.repeat_cancel_at):
                        await turn.released.wait()
                    if connection.prompted is turn:  # The reader may have run first.
                        connection.send_cancel()
        if connection.prompted is turn:
            self.conversation.poison()
        self.conversation.went_idle()

    async def _start(self, turn: TurnState) -> None:
        if self._send_at_once(turn):
            return
        self._preparing = turn
        try:
            connection = await self.conversation.prepare(turn)
            if connection and turn.outcome is None and not self._send(connection, turn):
                raise await connection.process.ended()
        except Exception as error:
            self._fail(turn, error)
        self._preparing = None
        self.conversation.went_idle()

    def _send_next(self) -> None:
        """A cancelled turn has let go of the session. The next need not wait for the actor."""
        if self.line.turns:
            self._send_at_once(next(iter(self.line.turns)))

    def _send_at_once(self, turn: TurnState) -> bool:
        """True if that has dealt with the turn, one way or the other."""
        connection = self.conversation.ready_for(turn)
        try:
            return connection is not None and self._send(connection, turn)
        except Exception as error:
            self._fail(turn, error)
            return True

    def _fail(self, turn: TurnState, error: Exception) -> None:
        if not isinstance(error, HarnessError):  # From a runtime's own code, as a rule.
            error = AgentUnavailable(
                f"the turn could not start: {self._services.secrets(repr(error))}"
            )
            logger.error("%s", error)
        turn.fail(error)

    def _send(self, connection: AgentConnection, turn: TurnState) -> bool:
        turn.nursery = self._nursery
        if sent := connection.prompt(turn, turn.blocks):
            self._sent = connection, turn
            self.line.leave(turn)
        return sent

    def _is_behind(self, turn: TurnState) -> bool:
        connection, errand = self.conversation.connection, self._preparing
        if isinstance(errand, Errand) and errand.operation and errand is not turn:
            return True
        first = next(iter(self.line.turns), turn)
        return first is not turn or bool(connection and connection.prompted)

    def _obstacle(self, turn: TurnState) -> HarnessError | None:
        if self._is_behind(turn):
            return SessionBusy(f"session {self.conversation.name!r} is busy with another turn")
        return turn.obstacle

    def _wake(self) -> None:
        self._wakeup.set()
