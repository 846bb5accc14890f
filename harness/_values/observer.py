"""The hook through which traces and metrics watch turns."""

from collections.abc import Callable
from typing import TypeAlias

import attrs

from .events import Event
from .info import Configuration


@attrs.frozen
class TurnInfo:
    """A turn that is about to start. `session` is None for a throwaway session."""

    runtime_id: str
    session: str | None
    principal: str | None
    model: str | None
    prompt: str = attrs.field(repr=False)


class TurnObserver:
    """Watches one turn. Override what you need.

    The methods are called inline, so they must not block. What they raise is logged.
    """

    def prompted(self, conversation_id: str, configuration: Configuration) -> None:
        """A prompt went to the agent."""

    def event(self, event: Event) -> None:
        """An event happened, whether or not the caller ever takes it. The terminal one is last."""

    def released(self, cancel_latency: float | None) -> None:
        """The turn no longer holds its session. This is the last call.

        `cancel_latency` is the seconds from our cancel until the agent answered or was given
        up on, and None if no cancel was sent.
        """


Observer: TypeAlias = Callable[[TurnInfo], TurnObserver]
"""Called in the caller's own context as each turn starts."""
