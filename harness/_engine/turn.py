"""One turn: its events, its clock, and the one function that ends it."""

import contextvars
import functools
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import trio

from .._acp.messages import ToolCall
from .._util.aliases import Json
from .._values.errors import HarnessError, LimitExceeded, TurnCancelled, TurnTimeout
from .._values.events import Attachment, Completed, Event, Failed, Text, UserText
from .._values.limits import MIB, TURN_BYTES
from .._values.observer import TurnObserver
from .._values.policy import PermissionRequest
from .options import Selection
from .services import logger, start_in

Outcome: TypeAlias = Completed | Failed
Review: TypeAlias = Callable[[str, Completed], list[Json] | Outcome]
"""Judges the collected text: returns the outcome, or a further prompt for the same turn."""

_NO_QUEUE: deque[Any] = deque(maxlen=0)
_TEXT_OVERHEAD = 96  # A `Text`, its size and their places in the queues.


class TurnState:
    """The engine's side of a turn. Only its consumer ever waits."""

    outcome: Outcome | None = None
    idle_timeout: float | None = None
    observer: TurnObserver | None = None
    review: Review | None = None
    watched = False  # Whether an observer or an idle timeout wants to hear of each update.

    # Set by the session, and then by the connection.
    holder: Callable[["TurnState"], None] | None = None
    nursery: trio.Nursery
    obstacle: HarnessError | None = None
    cancel_sent_at: float | None = None
    grace_ends_at: float

    _held_bytes = 0
    _jobs = 0
    _wakeup: trio.Event | None = None
    _finished: trio.Event | None = None

    def __init__(
        self,
        blocks: list[Json],
        selection: Selection,
        timeout: float,
        wait_if_busy: float = math.inf,
        *,
        collect: bool = False,
    ) -> None:
        now = trio.current_time()
        self.blocks = blocks
        self.selection = selection
        self.timeout = timeout
        self.deadline = now + timeout
        self.patience = now + min(timeout, wait_if_busy)
        self.scope = trio.CancelScope(deadline=self.deadline)
        self.released = trio.Event()  # Set once the turn no longer holds its session.
        self.context = contextvars.copy_context()
        self.refused: list[PermissionRequest] = []
        self.tool_calls: dict[str, ToolCall] = {}
        self.tool_call_sizes: dict[str, int] = {}
        self.attachments: list[Attachment] = []
        # A turn either collects its answer or queues its events.
        self.text = bytearray() if collect else None
        self.events: deque[Event | UserText] = _NO_QUEUE if collect else deque()
        self._sizes: deque[int] = _NO_QUEUE if collect else deque()
        self._scopes: set[trio.CancelScope] = set()

    @trio.lowlevel.enable_ki_protection
    def settle(self, outcome: Outcome, *, drop_backlog: bool = False) -> None:
        """End the turn. The first caller wins.

        Cancelling a scope only schedules its task, and the reader may run first. So the holder
        stops delivery, sends the cancel and answers open requests here, before anyone else runs.
        """
        if self.outcome is not None:
            return
        self.outcome = outcome
        if self.holder:
            self.holder(self)
        for scope in self._scopes:
            scope.cancel()
        if drop_backlog:
            self.events.clear()
            self._sizes.clear()
        for waiter in (self._finished, self._wakeup):
            if waiter is not None:
                waiter.set()
        if self.observer:
            self.observe(self.observer.event, outcome)
        if self.cancel_sent_at is None:
            self.release()

    def fail(self, error: HarnessError) -> None:
        self.settle(Failed(error))

    def cancel(self, why: str = "the turn was cancelled") -> None:
        if self.outcome is None:
            self.settle(Failed(TurnCancelled(why)), drop_backlog=True)

    def expire(self) -> None:
        if self.outcome is not None:
            return
        if self.idle_timeout and trio.current_time() < self.deadline:
            why = f"the agent was silent for {self.idle_timeout:g} s"
        else:
            why = f"the turn did not finish in {self.timeout:g} s"
        self.settle(Failed(TurnTimeout(why)), drop_backlog=True)

    def release(self) -> None:
        self.released.set()
        if self.observer:
            sent = self.cancel_sent_at
            latency = None if sent is None else trio.current_time() - sent
            self.observe(self.observer.released, latency)

    # The producer's side.

    def add_text(self, text: str) -> None:
        if self.watched and not self._watch(Text(text)):
            return
        if self.text is None:
            size = text.__sizeof__() + _TEXT_OVERHEAD
            self.events.append(Text(text))
            self._sizes.append(size)
            self._held_bytes += size
            if self._wakeup is not None or self._held_bytes > TURN_BYTES:
                self._announce()
        else:
            self.text += text.encode()
            if len(self.text) > TURN_BYTES:
                self._overflow("text")

    def add(self, event: Event | UserText, size: int) -> None:
        if self.watched and not isinstance(event, UserText) and not self._watch(event):
            return
        if self.text is None:
            self.events.append(event)
            self._sizes.append(size)
        elif isinstance(event, Attachment):
            self.attachments.append(event)
        else:
            return
        self._held_bytes += size
        self._announce()

    def hold(self, size: int) -> None:
        """Count memory that is kept for this turn outside its queue. Negative frees it."""
        self._held_bytes += size
        if self._held_bytes > TURN_BYTES:
            self._overflow("undelivered events")

    def _announce(self) -> None:
        self.hold(0)
        if self._wakeup is not None:
            self._wakeup.set()
            self._wakeup = None

    def _overflow(self, what: str) -> None:
        self.events.clear()  # A load goes on replaying after its caller has given up.
        self._sizes.clear()
        error = LimitExceeded(f"the turn has over {TURN_BYTES // MIB} MiB of {what}")
        self.fail(error)

    def _watch(self, event: Event) -> bool:
        """False if the observer has just cancelled the turn."""
        self.heard()
        if self.observer:
            self.observe(self.observer.event, event)
        return self.outcome is None

    def observe(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            self.context.copy().run(method, *arguments)
        except Exception:
            logger.exception("a turn's observer failed")

    def heard(self) -> None:
        """Restart the idle clock, or stop it while the agent waits on us."""
        if self.idle_timeout and self.outcome is None:
            silence = math.inf if self._jobs else self.idle_timeout
            self.scope.deadline = min(self.deadline, trio.current_time() + silence)

    # The consumer's side.

    def take(self) -> Event | UserText:
        self._held_bytes -= self._sizes.popleft()
        return self.events.popleft()

    def changed(self) -> Awaitable[None]:
        """Wait for an event to be queued, or for the end."""
        self._wakeup = trio.Event()
        return self._wakeup.wait()

    def finished(self) -> Awaitable[None]:
        """Wait for the end."""
        self._finished = trio.Event()
        if self.outcome:
            self._finished.set()
        return self._finished.wait()

    # Work that lasts no longer than the turn.

    def bind(self, scope: trio.CancelScope) -> trio.CancelScope:
        """Have `scope` cancelled when the turn ends."""
        if self.outcome is None:
            self._scopes.add(scope)
        else:
            scope.cancel()
        return scope

    def start_task(self, job: Callable[[], Awaitable[None]], scope: trio.CancelScope) -> None:
        self._jobs += 1
        self.heard()
        run = functools.partial(self._run_task, job, self.bind(scope))
        start_in(self.nursery, self.context, run)

    async def _run_task(self, job: Callable[[], Awaitable[None]], scope: trio.CancelScope) -> None:
        try:
            with scope:
                await job()
        except Exception:
            logger.exception("a task of a turn failed")
        finally:
            self._scopes.discard(scope)
            self._jobs -= 1
            self.heard()
