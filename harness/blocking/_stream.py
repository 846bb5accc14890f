"""A streamed turn, as a thread holds it."""

from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NoReturn, Self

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
    # backlog in force. Once there is an outcome, the engine is done with the turn's events.

    def __init__(self, loop: Loop, turn: TrioTurn) -> None:
        self._loop = loop
        self._turn = turn
        self._batch: deque[Event] = deque()
        self._exhausted = False

    @property
    def outcome(self) -> Completed | Failed | None:
        """The terminal event, or None while the turn runs. It is always set after the block."""
        return self._turn.outcome

    @property
    def refused(self) -> tuple[PermissionRequest, ...]:
        """What the agent has asked to do in this turn, and was refused."""
        return self._turn.refused

    def cancel(self) -> None:
        """End the turn now, from any thread: the next event is `Failed` with `TurnCancelled`.

        This does nothing to a turn that has already ended, whose events still all arrive.
        """
        if self._turn.outcome is None:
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

    def take_nowait(self, limit: int | None = None) -> list[Event]:
        """Take the events that have already come, up to `limit`, without waiting for any."""
        outcome = self.outcome
        if outcome:
            self._keep(self._turn.take_nowait())
        else:
            self._loop.run_sync(lambda: self._keep(self._turn.take_nowait(limit)))
        if type(outcome) is Failed and isinstance(outcome.cause, TurnCancelled | TurnTimeout):
            self._batch.clear()
        count = len(self._batch) if limit is None else min(limit, len(self._batch))
        events = [self._batch.popleft() for _ in range(count)]
        if outcome and count != limit and not self._exhausted:
            self._exhausted = True
            events.append(outcome)
        return events

    def __next__(self) -> Event:
        while type(outcome := self._turn.outcome) is not Failed:
            if self._batch:
                return self._batch.popleft()
            if outcome:
                break
            self._wait()
        for event in self.take_nowait(1):
            return event
        raise StopIteration

    def _wait(self) -> None:
        try:
            self._loop.run(self._fetch)
        except trio.ClosedResourceError:
            self.cancel()
        except KeyboardInterrupt:
            self.cancel()
            raise

    async def _fetch(self) -> None:
        if first := await anext(self._turn, None):
            self._keep([first, *self._turn.take_nowait(_BATCH)])

    def _keep(self, events: list[Event]) -> None:
        # Not the terminal one: a fetch that Ctrl-C left behind could take it from the caller.
        self._batch.extend(events[:-1] if events and events[-1].terminal else events)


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
