"""What an agent has put out in one turn, until the caller takes it. Only the caller ever waits."""

from collections import deque
from collections.abc import Awaitable
from typing import Any, TypeAlias

import trio

from .._acp.tool_calls import ToolCalls
from .._values.errors import LimitExceeded, TurnCancelled, TurnTimeout
from .._values.events import Attachment, Completed, Event, Failed, Text, UserText
from .._values.limits import MIB, TURN_BYTES
from .._values.policy import PermissionRequest
from .watch import Watch

Outcome: TypeAlias = Completed | Failed

_TEXT_OVERHEAD = 96  # A `Text`, its size and their places in the queues.
_NO_QUEUE: deque[Any] = deque(maxlen=0)


class Output:
    """It either collects an answer or queues events. Adding past the limit is a `LimitExceeded`."""

    outcome: Outcome | None = None
    _held_bytes = 0
    _wakeup: trio.Event | None = None

    def __init__(self, watch: Watch | None, *, collect: bool) -> None:
        self.text = bytearray() if collect else None
        self.events: deque[Event | UserText] = _NO_QUEUE if collect else deque()
        self.attachments: list[Attachment] = []
        self.refused: list[PermissionRequest] = []
        self.tool_calls = ToolCalls()
        self._sizes: deque[int] = _NO_QUEUE if collect else deque()
        self._watch = watch

    def heard(self, *, more_jobs: int = 0) -> None:
        if self._watch:
            self._watch.heard(more_jobs=more_jobs)

    def add_text(self, text: str) -> None:
        if self._watch:
            self._watch.event(Text(text))
        if self.outcome is not None:  # An observer may have just cancelled the turn.
            return
        if self.text is None:
            size = text.__sizeof__() + _TEXT_OVERHEAD
            self.events.append(Text(text))
            self._sizes.append(size)
            self._held_bytes += size
            if self._wakeup is not None or self._held_bytes > TURN_BYTES:
                self.hold(0)
                self._wake()
        else:
            self.text += text.encode()
            if len(self.text) > TURN_BYTES:
                raise _overflow("text")

    def add(self, event: Event | UserText, size: int) -> None:
        if self._watch and self.outcome is None and not isinstance(event, UserText):
            self._watch.event(event)
        if self.outcome is not None:
            return
        if self.text is None:
            self.events.append(event)
            self._sizes.append(size)
            self.hold(size)
            self._wake()
        elif isinstance(event, Attachment):
            self.attachments.append(event)
            self.hold(size)

    def hold(self, size: int) -> None:
        """Count memory that is kept for this turn. Negative frees it."""
        self._held_bytes += size
        if self._held_bytes > TURN_BYTES and size >= 0:
            self._drop_backlog()
            raise _overflow("undelivered events")

    def finish(self, outcome: Outcome) -> None:
        if type(outcome) is Failed and isinstance(outcome.cause, TurnCancelled | TurnTimeout):
            self._drop_backlog()
        self.outcome = outcome  # Last, since another thread may take the events from here on.
        self._wake()

    def take(self) -> Event | UserText:
        self._held_bytes -= self._sizes.popleft()
        return self.events.popleft()

    def changed(self) -> Awaitable[None]:
        """Wait for an event to be queued, or for the end."""
        self._wakeup = trio.Event()
        return self._wakeup.wait()

    def _wake(self) -> None:
        if self._wakeup is not None:
            self._wakeup.set()
            self._wakeup = None

    def _drop_backlog(self) -> None:
        self.events.clear()
        self._sizes.clear()


def _overflow(what: str) -> LimitExceeded:
    return LimitExceeded(f"the turn has over {TURN_BYTES // MIB} MiB of {what}")
