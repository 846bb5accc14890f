"""A turn: what it asks, its scope, and where its output goes. Its session drives it."""

import contextvars
import math
from collections.abc import Callable

import trio

from .._util.aliases import Json
from .._values.errors import TurnTimeout
from .._values.events import Completed, StopReason
from .._values.observer import TurnObserver
from .._values.settings import Options
from .follow_ups import FollowUps, Review
from .options import Negotiator
from .output import Outcome, Output
from .view import Selection, View
from .watch import Watch


class Turn:
    def __init__(
        self,
        view: View,
        blocks: list[Json],
        options: Options,
        wait_if_busy: float,
        observer: TurnObserver | None,
        review: Review | None,
        *,
        collect: bool,
    ) -> None:
        now = trio.current_time()
        self.view = view
        self.blocks = blocks  # Of the next prompt.
        self.selection: Selection = (options.provider, options.model, options.mode)
        self.patience = now + wait_if_busy
        self._timeout = options.timeout or view.settings.timeout
        self.scope = trio.CancelScope(deadline=now + self._timeout)
        self.released = trio.Event()  # Set once the turn no longer holds its session.
        self.context = contextvars.copy_context()
        idle_timeout = options.idle_timeout or view.settings.idle_timeout
        watched = observer or idle_timeout
        self.watch = Watch(self.scope, self.context, observer, idle_timeout) if watched else None
        self.output = Output(self.watch, collect=collect)
        self._follow_ups = FollowUps(self.output, review) if review else None

    @property
    def outcome(self) -> Outcome | None:
        return self.output.outcome

    def timed_out(self) -> TurnTimeout:
        if self.watch and (seconds := self.watch.silent_for()):
            return TurnTimeout(f"the agent was silent for {seconds:g} s")
        return TurnTimeout(f"the turn did not finish in {self._timeout:g} s")

    def prompted(self, conversation_id: str, options: Negotiator) -> None:
        self.patience = math.inf
        if self._follow_ups:
            self._follow_ups.prompted()
        if self.watch:
            self.watch.prompted(conversation_id, options.configuration)

    @property
    def was_refused(self) -> bool:
        """Whether the latest prompt has had a request refused."""
        return len(self.output.refused) > (self._follow_ups.told if self._follow_ups else 0)

    def review(self, completed: Completed, mask: Callable[[str], str]) -> Outcome | None:
        """The outcome of a prompt that the agent has finished. None if another is to follow."""
        if not self._follow_ups and completed.reason is not StopReason.PERMISSION_DENIED:
            return completed
        self._follow_ups = self._follow_ups or FollowUps(self.output, None)
        verdict = self.context.copy().run(self._follow_ups.after, completed, mask)
        if not isinstance(verdict, list):
            return verdict
        self.blocks = verdict
        return None

    def finish(self, outcome: Outcome) -> None:
        self.output.finish(outcome)
        if self.watch:
            self.watch.finished(outcome)

    def release(self, *, after_cancel: bool = False) -> None:
        self.released.set()
        if self.watch:
            self.watch.released(after_cancel=after_cancel)
