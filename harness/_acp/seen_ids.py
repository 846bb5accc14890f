"""Message and tool-call ids, which tell when an agent sends more of an earlier turn's output."""

import itertools

_KEPT = 32  # Besides those of the latest turn.
_KEPT_IN_A_TURN = 4096


class SeenIds:
    """The latest ids of one conversation. They are kept while it is away from its process."""

    def __init__(self, *, of_messages: bool) -> None:
        self.of_messages = of_messages  # False where a later turn may reuse a message's id.
        self._origin: object = None
        self._turn = 0
        self._turn_of: dict[int, int] = {}  # Keyed by hash, to keep idle sessions small.

    def move_to(self, origin: object) -> None:
        """Tell processes apart: a new one may count its ids from the start again."""
        self._origin = hash(origin)

    def next_turn(self) -> None:
        if len(self._turn_of) > 2 * _KEPT:
            self._keep(_KEPT + sum(turn == self._turn for turn in self._turn_of.values()))
        self._turn += 1

    def add(self, id: str) -> None:
        self._turn_of.pop(hash((self._origin, id)), None)
        self._turn_of[hash((self._origin, id))] = self._turn
        if len(self._turn_of) > 2 * _KEPT_IN_A_TURN:
            self._keep(_KEPT_IN_A_TURN)

    def is_old(self, id: str) -> bool:
        return self._turn_of.get(hash((self._origin, id)), self._turn) != self._turn

    def _keep(self, count: int) -> None:
        surplus = max(0, len(self._turn_of) - count)
        self._turn_of = dict(itertools.islice(self._turn_of.items(), surplus, None))
