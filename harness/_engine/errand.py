"""What a session does in its turn, other than a prompt."""

from .._values.info import Operation, Session
from .options import NO_SELECTION
from .turn import TurnState


class Errand(TurnState):
    """A place in a session's line that sends no prompt: it opens, loads, resumes or forks."""

    session: Session
    forked_id: str

    def __init__(self, timeout: float, operation: Operation | None, id: str | None = None) -> None:
        super().__init__([], NO_SELECTION, timeout)
        self.operation = operation
        self.id = id
