"""A streamed turn, as its caller holds it."""

from collections.abc import AsyncIterator
from time import perf_counter
from typing import Self, cast

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._engine import turn as engine_turn
from .._engine.session import Session
from .._values.events import Completed, Event, Failed, Text
from .._values.policy import PermissionRequest

# A trip through the scheduler costs as much as twenty events. So a consumer with a backlog yields
# only when it has had the thread for a millisecond, which it checks every few dozen events.
_EVENTS_PER_CHECK = 32
_TIME_SLICE = 0.001


class Turn:
    """A turn under way. Iterate it for its events: the last is `Completed` or `Failed`.

    Cancelling one wait for an event loses nothing and does not end the turn; leaving the
    `stream()` block does. Iterating from two tasks at once is a `trio.BusyResourceError`.
    """

    def __init__(self, session: Session, turn: engine_turn.Turn) -> None:
        self._session = session
        self._turn = turn
        self._output = turn.output
        self._waiting = False
        self._exhausted = False
        self._until_check = 0
        self._yield_at = 0.0

    @property
    def outcome(self) -> Completed | Failed | None:
        """The terminal event, or None while the turn runs. It is always set after the block."""
        return self._output.outcome

    @property
    def refused(self) -> tuple[PermissionRequest, ...]:
        """What the agent has asked to do in this turn, and was refused."""
        return tuple(self._output.refused)

    def cancel(self) -> None:
        """End the turn now, from any task: the next event is `Failed` with `TurnCancelled`.

        This does nothing to a turn that has already ended, whose events still all arrive.
        """
        self._session.cancel(self._turn)

    def content(self) -> AsyncIterator[str]:
        """Iterate the text of the answer alone. Raises the cause if the turn fails."""
        return _Content(self)

    def take_nowait(self, limit: int | None = None) -> list[Event]:
        """Take the events that have already come, up to `limit`, without waiting for any."""
        output = self._output
        count = len(output.events) if limit is None else min(limit, len(output.events))
        events = [output.take() for _ in range(count)]
        if output.outcome and not self._exhausted and count != limit:
            self._exhausted = True
            events.append(output.outcome)
        return cast("list[Event]", events)  # Only a load queues `UserText`.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        output = self._output
        if self._waiting:
            raise trio.BusyResourceError("another task is already iterating this turn")
        if self._until_check and (output.events or output.outcome):
            self._until_check -= 1
            await checkpoint_if_cancelled()
        else:
            self._waiting = True
            try:
                if not output.events and not output.outcome:
                    while not output.events and not output.outcome:
                        await output.changed()
                    self._yield_at = perf_counter() + _TIME_SLICE
                elif perf_counter() > self._yield_at:
                    await trio.lowlevel.checkpoint()
                    self._yield_at = perf_counter() + _TIME_SLICE
                else:
                    await checkpoint_if_cancelled()
            finally:
                self._waiting = False
            self._until_check = _EVENTS_PER_CHECK
        if output.events:
            return output.take()  # type: ignore[return-value]
        if self._exhausted:
            raise StopAsyncIteration
        self._exhausted = True
        assert output.outcome
        return output.outcome


class _Content:
    # Not a generator, which would need closing when its loop is left early.

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while True:
            event = await self._turn.__anext__()
            if type(event) is Text:
                return event.text
            if type(event) is Failed:
                raise event.cause
