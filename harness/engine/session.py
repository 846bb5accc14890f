"""The session actor, and the cancel protocol.

Theory of operation
-------------------

A session runs one turn at a time, in order of arrival. A turn is in one of three states:

    in line  ->  prompted  ->  released
       |                          ^
       +--------------------------+     (it ended first, and nothing was sent)

Whoever ends a turn (the caller, its deadline, the agent's answer, the agent's death) calls
`TurnState.settle`, and the first call wins. That one synchronous function frees the caller, stops
delivery, sends `session/cancel` if the prompt is unanswered, and cancels the turn's scopes. So
the caller never waits for this actor, and nothing depends on which task runs next.

The actor keeps the time. It waits for the answer inside the turn's scope, and then inside the
grace, while output goes nowhere. Updates carry no turn id, so a prompt that is still unanswered
after that poisons the session on its process, and the actor leaves that process for good.

A turn's deadline never cancels the opening of a session, which would leak it: opening happens
outside the turn's scope, and each turn in line has a small task that keeps its time.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable

import trio

from ..errors import AgentUnavailable, HarnessError, SessionBusy
from .connection import AgentConnection
from .conversation import Conversation
from .services import Services, logger
from .turn import TurnState

_REPEAT_CANCEL_SECONDS = 1.0


class SessionActor:
    def __init__(
        self, services: Services, conversation: Conversation, on_close: Callable[[], None]
    ) -> None:
        self.conversation = conversation
        self.line: OrderedDict[TurnState, trio.CancelScope] = OrderedDict()
        self.done = trio.Event()
        self._services = services
        self._on_close = on_close
        self._closed = False
        self._forget = False
        self._wakeup = trio.Event()
        conversation.wake_actor = self._wake

    def submit(self, turn: TurnState) -> None:
        turn.holder = self._leave_line
        connection = self.conversation.connection
        busy = bool(self.line or (connection and connection.prompted))
        # With nothing to open or change, the prompt goes out from here and the actor catches up.
        if not busy and connection and self._send_at_once(connection, turn):
            pass
        elif busy and turn.patience <= trio.current_time():
            turn.fail(self._busy())
        elif turn.outcome is None:
            self.line[turn] = scope = trio.CancelScope()
            self._services.start_soon(functools.partial(self._keep_time, turn, scope))
        self._wake()

    def close(self, why: str, *, forget: bool) -> None:
        """End every turn now. The actor sees the running one through, and then stops."""
        if not self._closed:
            self._closed, self._forget = True, forget
            self._on_close()
        for turn in list(self.line):
            turn.cancel(why)
        if (connection := self.conversation.connection) and connection.prompted:
            connection.prompted.cancel(why)
        self._wake()

    async def run(self, on_done: Callable[[], None]) -> None:
        conversation = self.conversation
        # The agent's requests are served here, and not under the turn's scope, so that a slow
        # callback cannot hold a turn past its end.
        async with trio.open_nursery() as self._requests:
            try:
                while True:
                    connection = conversation.connection
                    if connection and connection.prompted:
                        await self._see_through(connection, connection.prompted)
                    elif self._closed:
                        break
                    elif connection and connection.must_leave:
                        await conversation.detach()
                    elif self.line:
                        await self._start(next(iter(self.line)))
                    else:
                        await self._rest()
                await conversation.end(forget=self._forget)
            finally:
                conversation.abandon()
                on_done()
                self.done.set()

    async def _see_through(self, connection: AgentConnection, turn: TurnState) -> None:
        with turn.scope:  # Cancelled when the turn ends early, or by its deadline.
            await turn.released.wait()
        if not turn.released.is_set():
            turn.expire()
            assert turn.cancel_sent_at is not None
            with trio.move_on_at(turn.cancel_sent_at + self._services.settings.cancel_grace):
                while not await _happens_within(_REPEAT_CANCEL_SECONDS, turn.released):
                    connection.send_cancel()
            if not turn.released.is_set():
                self.conversation.poison()
        self.conversation.went_idle()

    async def _start(self, turn: TurnState) -> None:
        try:
            connection = await self.conversation.prepare(turn)
            if connection and turn.outcome is None and not self._send(connection, turn):
                raise await connection.process.ended()
        except HarnessError as error:
            turn.fail(error)
        except Exception as error:
            told = self._services.secrets(repr(error))
            logger.error("opening a session failed: %s", told)
            turn.fail(AgentUnavailable(f"opening the session failed: {told}"))
        self.conversation.went_idle()

    async def _rest(self) -> None:
        self._wakeup = trio.Event()
        with trio.move_on_at(self.conversation.expires_at):
            await self._wakeup.wait()
        if not self._wakeup.is_set():
            self.close("the session expired", forget=True)

    async def _keep_time(self, turn: TurnState, in_line: trio.CancelScope) -> None:
        with in_line:
            await trio.sleep_until(turn.patience)
            if turn in self.line and (obstacle := self._obstacle(turn)):
                turn.fail(obstacle)
            await trio.sleep_until(turn.deadline)
            turn.expire()

    def _obstacle(self, turn: TurnState) -> HarnessError | None:
        connection = self.conversation.connection
        if (connection and connection.prompted) or next(iter(self.line)) is not turn:
            return self._busy()
        return turn.obstacle

    def _busy(self) -> SessionBusy:
        return SessionBusy(f"session {self.conversation.name!r} is busy with an earlier turn")

    def _send_at_once(self, connection: AgentConnection, turn: TurnState) -> bool:
        if connection.options.settled != turn.selection or connection.must_leave:
            return False
        try:
            return bool(turn.blocks) and self._send(connection, turn)
        except HarnessError as error:
            turn.fail(error)
            return False

    def _send(self, connection: AgentConnection, turn: TurnState) -> bool:
        turn.nursery = self._requests
        sent = connection.prompt(turn, turn.blocks)
        if sent:
            self._leave_line(turn)
        return sent

    def _leave_line(self, turn: TurnState) -> None:
        if scope := self.line.pop(turn, None):
            scope.cancel()

    def _wake(self) -> None:
        self._wakeup.set()


async def _happens_within(seconds: float, event: trio.Event) -> bool:
    with trio.move_on_after(seconds):
        await event.wait()
    return event.is_set()
