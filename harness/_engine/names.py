"""A session's name, and its hold on that name in the store."""

from typing import TYPE_CHECKING, NamedTuple

import trio

from .._values.errors import HarnessError, SessionBusy
from .services import logger
from .turn import TurnState

if TYPE_CHECKING:
    from .store import Store

_POLL_SECONDS = 0.1


class Key(NamedTuple):
    """What tells sessions apart. A throwaway session has no name."""

    scope: str
    principal: str | None
    name: str | None


class StoredName:
    held = False
    conversation: str | None = None  # As the store has it.

    def __init__(self, store: "Store", key: Key) -> None:
        self._store = store
        self._key = key

    async def hold(self, turn: TurnState) -> None:
        """Wait while another program has the name. If the turn gives up, `held` stays False."""
        while not (claim := await self._store.claim(self._key, self)).granted:
            turn.obstacle = SessionBusy(f"session {self._key.name!r} is open in another program")
            with turn.bind(trio.move_on_at(turn.patience)) as waiting:
                await trio.sleep(_POLL_SECONDS)
            if waiting.cancelled_caught:
                return turn.fail(turn.obstacle)
        turn.obstacle = None
        self.held, self.conversation = True, claim.conversation

    async def record(self, conversation: str | None, *, adopted: bool = False) -> None:
        """An `adopted` conversation that has another name is a `SessionBusy`."""
        if conversation != self.conversation:
            await self._store.record(self._key, self, conversation, exclusive=adopted)
            self.conversation = conversation

    async def release(self, *, forget: bool) -> None:
        try:
            if self.held:
                await self._store.release(self._key, self, forget=forget)
        except HarnessError as error:
            logger.error("session %r could not be released: %s", self._key.name, error)
