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
outside the turn's scope. A scope that nobody has entered never fires, so a second task keeps
the time of the turns in line, and of the session's expiry.
"""

from collections import OrderedDict
from collections.abc import Callable

import trio

from ..errors import AgentUnavailable, HarnessError, SessionBusy
from .connection import AgentConnection
from .conversation import Conversation
from .services import Services, logger
from .turn import TurnState


class SessionActor:
    def __init__(
        self, services: Services, conversation: Conversation, on_close: Callable[[], None]
    ) -> None:
        self.conversation = conversation
        self.line: OrderedDict[TurnState, None] = OrderedDict()
        self.done = trio.Event()
        self._services = services
        self._on_close = on_close
        self._closed = False
        self._forget = False
        self._wakeup = trio.Event()
        self._alarm = trio.CancelScope()
        conversation.wake_actor = self._wake

    def submit(self, turn: TurnState) -> None:
        # With nothing to open or change, the prompt goes out from here and the actor catches up.
        if not self._is_next(turn) or not self._send_at_once(turn):
            turn.holder = self._leave_line
            self.line[turn] = None
            self._check_time(turn, trio.current_time())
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
        # The agent's requests are served in this nursery, and not under the turn's scope, so that
        # a slow callback cannot hold a turn past its end.
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._keep_time)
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
                    elif trio.current_time() >= conversation.expires_at:
                        self.close("the session expired", forget=True)
                    else:
                        self._set_alarm(conversation.expires_at)
                        self._wakeup = trio.Event()
                        await self._wakeup.wait()
                await conversation.end(forget=self._forget)
            finally:
                conversation.abandon()
                on_done()
                self.done.set()
                self._nursery.cancel_scope.cancel()

    async def _see_through(self, connection: AgentConnection, turn: TurnState) -> None:
        with (
            turn.scope
        ):  # Until the turn's deadline or, if it ends early, the cancel's first repeat.
            await turn.released.wait()
        turn.expire()
        if not turn.released.is_set():
            with trio.move_on_at(turn.grace_ends_at):  # Still busy, and output goes nowhere.
                while not turn.released.is_set():
                    with trio.move_on_at(connection.repeat_cancel_at) as repeat:
                        await turn.released.wait()
                    if repeat.cancelled_caught:
                        connection.send_cancel()
        if not turn.released.is_set():
            self.conversation.poison()
        self.conversation.went_idle()

    async def _start(self, turn: TurnState) -> None:
        if self._send_at_once(turn):
            return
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

    def _send_at_once(self, turn: TurnState) -> bool:
        """True if that has dealt with the turn, one way or the other."""
        connection = self.conversation.ready_for(turn)
        try:
            return connection is not None and self._send(connection, turn)
        except HarnessError as error:
            turn.fail(error)
            return True

    def _send(self, connection: AgentConnection, turn: TurnState) -> bool:
        turn.nursery = self._nursery
        if sent := connection.prompt(turn, turn.blocks):
            self._leave_line(turn)
        return sent

    # The line.

    def _is_next(self, turn: TurnState) -> bool:
        connection = self.conversation.connection
        return not (connection and connection.prompted) and next(iter(self.line), turn) is turn

    def _leave_line(self, turn: TurnState) -> None:
        self.line.pop(turn, None)

    @trio.lowlevel.enable_ki_protection
    async def _keep_time(self) -> None:
        while True:
            with self._alarm:
                await trio.sleep_forever()
            self._alarm = trio.CancelScope()
            now = trio.current_time()
            for turn in list(self.line):
                self._check_time(turn, now)
            self._wake()  # To see whether the session has expired.

    def _check_time(self, turn: TurnState, now: float) -> None:
        """End a turn in line whose time is up, or set the alarm for it."""
        if now >= turn.patience and not self._is_next(turn):
            turn.fail(SessionBusy(f"session {self.conversation.name!r} is busy with another turn"))
        elif now >= turn.patience and turn.obstacle:
            turn.fail(turn.obstacle)
        elif now >= turn.deadline:
            turn.expire()
        else:
            self._set_alarm(turn.patience if now < turn.patience else turn.deadline)

    def _set_alarm(self, when: float) -> None:
        if when < self._alarm.deadline:
            self._alarm.deadline = when

    def _wake(self) -> None:
        self._wakeup.set()
