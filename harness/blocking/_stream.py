"""A streamed turn, as a thread holds it."""

from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NoReturn, Self, cast

import trio

from .. import Completed, Event, Failed, PermissionRequest, Text, TurnCancelled, TurnTimeout
from .. import Prompt as TrioPrompt
from .. import Turn as TrioTurn
from ._loop import Loop, Result, unwrap

_BATCH = 16384  # Moving this many events keeps the other sessions waiting for about 2 ms.


class Turn:
    """A turn under way. Iterate it for its events: the last is `Completed` or `Failed`.

    Ctrl-C during a wait for an event cancels the turn. Waiting from two threads at once is a
    `trio.BusyResourceError`.
    """

    # A trip to the trio thread costs as much as a hundred events, so each one fetches all that
    # have come. None is made before those are used up, which leaves the engine's limit on the
    # backlog in force. Once there is an outcome, the engine is done with its queue.

    def __init__(self, loop: Loop, turn: TrioTurn) -> None:
        self._loop = loop
        self._turn = turn
        self._state = turn._state
        self._batch: deque[Event] = deque()
        self._queue = cast("deque[Event]", self._state.events)
        self._waiting = False
        self._exhausted = False

    @property
    def outcome(self) -> Completed | Failed | None:
        """The terminal event, or None while the turn runs. It is always set after the block."""
        return self._state.outcome

    @property
    def refused(self) -> tuple[PermissionRequest, ...]:
        """What the agent has asked to do in this turn, and was refused."""
        return self._turn.refused

    def cancel(self) -> None:
        """End the turn now, from any thread: the next event is `Failed` with `TurnCancelled`.

        This does nothing to a turn that has already ended, whose events still all arrive.
        """
        if self._state.outcome is None:
            self._loop.run_sync(self._turn.cancel)

    def content(self) -> Iterator[str]:
        """Iterate the text of the answer alone. Raises the cause if the turn fails."""
        for event in self:
            if type(event) is Text:
                yield event.text
            elif type(event) is Failed:
                raise event.cause

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while (outcome := self._state.outcome) is None:
            if self._batch:
                return self._batch.popleft()
            self._wait()
        if type(outcome) is Failed and isinstance(outcome.cause, TurnCancelled | TurnTimeout):
            self._batch.clear()
        elif backlog := self._batch or self._queue:
            return backlog.popleft()
        if self._exhausted:
            raise StopIteration
        self._exhausted = True
        return outcome

    def _wait(self) -> None:
        try:
            self._loop.run(self._fetch)
        except trio.ClosedResourceError:
            self.cancel()
        except KeyboardInterrupt:
            self.cancel()
            raise

    async def _fetch(self) -> None:
        state = self._state
        if self._waiting:
            raise trio.BusyResourceError("another thread is already iterating this turn")
        if not state.events and not state.outcome:
            self._waiting = True
            try:
                await state.changed()
            finally:
                self._waiting = False
        if not state.outcome:
            events = [state.take() for _ in range(min(len(state.events), _BATCH))]
            self._batch.extend(cast("list[Event]", events))


class Stream:
    """The `with` block of a turn. A task on the trio thread holds its `async with` open."""

    def __init__(self, loop: Loop, prompt: TrioPrompt) -> None:
        self._loop = loop
        self._stream = prompt.stream()
        self._scope = trio.CancelScope()
        self._turn: Turn | None = None

    def __enter__(self) -> Turn:
        self._loop.check_may_wait()
        if self._turn:
            raise RuntimeError("a stream runs once: call stream() again for another turn")
        entered: SimpleQueue[Result[Turn]] = SimpleQueue()

        async def hold() -> NoReturn:
            async with self._stream as turn:
                entered.put(Turn(self._loop, turn))
                await trio.sleep_forever()

        try:
            self._loop.start(hold, self._scope, entered.put)
            self._turn = unwrap(entered.get())
        except BaseException:
            self._loop.cancel(self._scope)
            raise
        return self._turn

    def __exit__(self, *_: object) -> None:
        try:
            assert self._turn
            self._turn.cancel()
        finally:
            self._loop.cancel(self._scope)
