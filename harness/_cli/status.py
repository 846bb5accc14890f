"""How a command ends: its exit status, and its last words."""

import enum
import logging
import signal
import sys

from .. import Completed, Failed, SessionLost, StopReason, Turn, TurnTimeout
from .text import one_line, printable


class Status(enum.IntEnum):
    """The exit statuses, which are those of acpx."""

    OK = 0
    ERROR = 1
    USAGE = 2
    TIMEOUT = 3
    NO_SESSION = 4
    PERMISSION_DENIED = 5
    INTERRUPTED = 130


def quit_signals() -> list[signal.Signals]:
    """Unhandled, these would end a command before it has removed the agent's temporary files."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGTERM] if under_nohup else [signal.SIGTERM, signal.SIGHUP]


def status_of(error: Exception) -> Status:
    match error:
        case ValueError():
            return Status.USAGE
        case TurnTimeout():
            return Status.TIMEOUT
        case SessionLost():
            return Status.NO_SESSION
    return Status.ERROR


def complain(what: object) -> None:
    print(f"acp-harness: {printable(str(what))}", file=sys.stderr)


def report(turn: Turn) -> Status:
    """Say what went wrong in a turn that has ended, if anything did."""
    for request in turn.refused:
        complain(f"permission refused: {one_line(request.command or request.title)}")
    match turn.outcome:
        case Failed(cause):
            complain(cause)
            return status_of(cause)
        case _ if turn.refused:
            return Status.PERMISSION_DENIED
        case Completed(reason) if reason != StopReason.END_TURN:
            complain(f"the agent stopped early: {reason}")
            return Status.ERROR
    return Status.OK


class Complaints(logging.Handler):
    """Prints what the library logs, which may quote the agent."""

    def emit(self, record: logging.LogRecord) -> None:
        complain(self.format(record))
