"""The turns that wait for a session, and the clock that they share."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable

import trio

from .._values.errors import HarnessError
from .turn import TurnState

_order = itertools.count()


class Line:
    """A scope that nobody has entered never fires, so `keep_time` ends the turns that wait.

    `obstacle` tells what a turn is waiting for, or None if its session is only being opened.
    """

    def __init__(self, obstacle: Callable[[TurnState], HarnessError | None]) -> None:
        self.turns: OrderedDict[TurnState, None] = OrderedDict()
        self._obstacle = obstacle
        self._due: list[tuple[float, int, TurnState]] = []  # A heap. Some of these have left.
        self._alarm = trio.CancelScope()

    def join(self, turn: TurnState) -> None:
        turn.holder = self.leave
        self.turns[turn] = None
        self._check_time(turn, trio.current_time())

    def leave(self, turn: TurnState) -> None:
        self.turns.pop(turn, None)
        if len(self._due) > 2 * len(self.turns):
            self._due = [entry for entry in self._due if entry[2] in self.turns]
            heapq.heapify(self._due)

    def ring_by(self, when: float) -> None:
        if when < self._alarm.deadline:
            self._alarm.deadline = when

    @trio.lowlevel.enable_ki_protection
    async def keep_time(self, on_ring: Callable[[], None]) -> None:
        while True:
            with self._alarm:
                await trio.sleep_forever()
            self._alarm, now = trio.CancelScope(), trio.current_time()
            while self._due and self._due[0][0] <= now:
                if (turn := heapq.heappop(self._due)[2]) in self.turns:
                    self._check_time(turn, now)
            if self._due:
                self.ring_by(self._due[0][0])
            on_ring()

    def _check_time(self, turn: TurnState, now: float) -> None:
        if now >= turn.patience and (obstacle := self._obstacle(turn)):
            turn.fail(obstacle)
        elif now >= turn.deadline:
            turn.expire()
        else:
            due = turn.patience if now < turn.patience else turn.deadline
            heapq.heappush(self._due, (due, next(_order), turn))
            self.ring_by(due)
