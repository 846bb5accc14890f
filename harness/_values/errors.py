"""Everything that can go wrong with a turn or an agent. A bad argument is a `ValueError`."""

from collections.abc import Sequence
from typing import Any, Self


class HarnessError(Exception):
    """The base of every error here.

    Attributes:
        partial: When raised by `call()`, the text of the answer so far.
    """

    partial: str = ""

    def __copy__(self) -> Self:
        # One death fails many turns, and each needs its own `partial` and traceback.
        twin = type(self).__new__(type(self), *self.args)
        twin.__dict__.update(self.__dict__)
        twin.__cause__ = self.__cause__
        return twin


class TurnTimeout(HarnessError):
    """The turn ran past its `timeout`, or the agent was silent for `idle_timeout`."""


class TurnCancelled(HarnessError):
    """The caller ended the turn, or closed its session or the client."""


class AgentError(HarnessError):
    """The agent, or the model behind it, answered with an error.

    Attributes:
        code: The agent's code, unchanged: a JSON-RPC code or an HTTP status.
        data: Whatever else the agent attached.
    """

    def __init__(self, message: str, code: int = -32603, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


class AuthRequired(AgentError):
    """The agent has no login or key, or its provider refused it."""


class AgentUnavailable(HarnessError):
    """The agent could not be started, or did not finish opening a session."""


class ConnectionLost(HarnessError):
    """The agent exited or hung up.

    Attributes:
        exit_status: As in `subprocess`: negative for a signal, None if it has not exited.
        stderr: The end of what it wrote to standard error, with secrets masked.
    """

    def __init__(self, message: str, exit_status: int | None = None, stderr: str = "") -> None:
        super().__init__(message)
        self.exit_status = exit_status
        self.stderr = stderr

    def __str__(self) -> str:
        message = super().__str__()
        return f"{message}; its stderr ended:\n{self.stderr}" if self.stderr else message


class SessionBusy(HarnessError):
    """The session or its conversation was in use for longer than the caller would wait."""


class AtCapacity(HarnessError):
    """The pool had no room for the session for as long as the caller would wait."""


class SessionLost(HarnessError):
    """The conversation could not be reattached. The session's next turn starts afresh."""


class UnsupportedOperation(HarnessError):
    """The agent does not offer something, so nothing was sent.

    Attributes:
        method: The ACP method concerned.
    """

    def __init__(self, message: str, method: str = "") -> None:
        super().__init__(message)
        self.method = method


class UnsupportedOption(HarnessError):
    """The agent does not offer the model, mode or provider that was asked for.

    Attributes:
        option: "model", "mode" or "provider".
        offered: The values that the agent does offer.
    """

    def __init__(self, message: str, option: str = "", offered: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.option = option
        self.offered = tuple(offered)


class LimitExceeded(HarnessError):
    """A message, a backlog or an answer grew past its stated limit."""


class InvalidOutput(HarnessError):
    """The answer did not hold a value of the type asked for, even after repairs.

    Attributes:
        text: The last answer.
        reason: What was wrong with it.
    """

    def __init__(self, message: str, text: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.text = text
        self.reason = reason
