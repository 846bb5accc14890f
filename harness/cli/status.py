"""How a command ends: its exit status, and its last words."""

import enum
import sys

from .. import SessionLost, TurnTimeout
from .text import printable


class Status(enum.IntEnum):
    """The exit statuses, which are those of acpx."""

    OK = 0
    ERROR = 1
    USAGE = 2
    TIMEOUT = 3
    NO_SESSION = 4
    PERMISSION_DENIED = 5
    INTERRUPTED = 130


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
