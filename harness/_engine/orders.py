"""What a session may be asked for, other than a turn."""

import math

import trio

from .._values import info
from .._values.errors import TurnTimeout
from .._values.info import Operation
from .names import Ref
from .output import Outcome, Output
from .view import NO_SELECTION, View


class Order:
    """Open the session, or load or resume the conversation `adopts` under its name, or fork it."""

    selection = NO_SELECTION
    patience = math.inf
    begun = False
    outcome: Outcome | None = None
    session: info.Session | None = None
    forked: Ref | None = None

    def __init__(self, view: View, operation: Operation | None, adopts: Ref | None) -> None:
        self.view = view
        self.operation = operation
        self.adopts = adopts
        self.forks = operation is Operation.FORK
        self.history = Output(None, collect=False)
        self.scope = trio.move_on_at(trio.current_time() + view.settings.timeout)
        self.released = trio.Event()

    def timed_out(self) -> TurnTimeout:
        what = self.operation or "opening the session"
        return TurnTimeout(f"{what} did not finish in {self.view.settings.timeout:g} s")

    def begin(self) -> None:
        self.begun = True

    def report(self, session: info.Session | None, forked: Ref | None) -> None:
        self.session, self.forked = session, forked

    def finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.history.finish(outcome)

    def release(self) -> None:
        self.released.set()
