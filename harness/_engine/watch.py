"""What hears of every update of a turn: its observer, and its idle timeout."""

import contextvars
import math
from collections.abc import Callable

import trio

from .._values.events import Event
from .._values.info import Configuration
from .._values.observer import TurnObserver
from .services import logger


class Watch:
    """The idle timeout brings the deadline of the turn's scope forward."""

    def __init__(
        self,
        scope: trio.CancelScope,
        context: contextvars.Context,
        observer: TurnObserver | None,
        idle_timeout: float | None,
    ) -> None:
        self._scope = scope
        self._deadline = scope.deadline
        self._context = context
        self._observer = observer
        self._idle_timeout = idle_timeout
        self._jobs = 0
        self._finished_at = 0.0

    def heard(self, *, more_jobs: int = 0) -> None:
        """Restart the idle clock, or stop it while the agent waits on a job of ours."""
        self._jobs += more_jobs
        if self._idle_timeout:
            silence = math.inf if self._jobs else self._idle_timeout
            self._scope.deadline = min(self._deadline, trio.current_time() + silence)

    def silent_for(self) -> float | None:
        """The idle timeout, if that and not the turn's own is what has passed."""
        return self._idle_timeout if trio.current_time() < self._deadline else None

    def prompted(self, conversation_id: str, configuration: Configuration) -> None:
        self.heard()
        if self._observer:
            self._tell(self._observer.prompted, conversation_id, configuration)

    def event(self, event: Event) -> None:
        self.heard()
        if self._observer:
            self._tell(self._observer.event, event)

    def finished(self, outcome: Event) -> None:
        self._finished_at = trio.current_time()
        self.event(outcome)

    def released(self, *, after_cancel: bool) -> None:
        if self._observer:
            latency = trio.current_time() - self._finished_at if after_cancel else None
            self._tell(self._observer.released, latency)

    def _tell(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            self._context.copy().run(method, *arguments)
        except Exception:
            logger.exception("a turn's observer failed")
