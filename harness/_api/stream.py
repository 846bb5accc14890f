"""A streamed turn, as its caller holds it."""

from collections.abc import AsyncIterator
from time import perf_counter
from typing import Self

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._engine.turn import TurnState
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

    def __init__(self, state: TurnState) -> None:
        self._state = state
        self._waiting = False
        self._exhausted = False
        self._until_check = 0
        self._yield_at = 0.0

    @property
    def outcome(self) -> Completed | Failed | None:
        """The terminal event, or None while the turn runs. It is always set after the block."""
        return self._state.outcome

    @property
    def refused(self) -> tuple[PermissionRequest, ...]:
        """What the agent has asked to do in this turn, and was refused."""
        return tuple(self._state.refused)

    def cancel(self) -> None:
        """End the turn now, from any task: the next event is `Failed` with `TurnCancelled`.

        This does nothing to a turn that has already ended, whose events still all arrive.
        """
        self._state.cancel()

    def content(self) -> AsyncIterator[str]:
        """Iterate the text of the answer alone. Raises the cause if the turn fails."""
        return _Content(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        state = self._state
        if self._waiting:
            raise trio.BusyResourceError("another task is already iterating this turn")
        if self._until_check and (state.events or state.outcome):
            self._until_check -= 1
            await checkpoint_if_cancelled()
        else:
            self._waiting = True
            try:
                if not state.events and not state.outcome:
                    await state.changed()
                    self._yield_at = perf_counter() + _TIME_SLICE
                elif perf_counter() > self._yield_at:
                    await trio.lowlevel.checkpoint()
                    self._yield_at = perf_counter() + _TIME_SLICE
                else:
                    await checkpoint_if_cancelled()
            finally:
                self._waiting = False
            self._until_check = _EVENTS_PER_CHECK
        if state.events:
            return state.take()  # type: ignore[return-value]  # Only a load queues `UserText`.
        if self._exhausted:
            raise StopAsyncIteration
        self._exhausted = True
        assert state.outcome
        return state.outcome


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
