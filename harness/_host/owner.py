"""What the host knows of the engine."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from .._acp.tool_calls import ToolCalls
from .._values.policy import PermissionRequest


class RunningTurn(Protocol):
    """The turn on whose behalf the agent asks something."""

    refused: list[PermissionRequest]
    tool_calls: ToolCalls

    def start_task(self, job: Callable[[], Awaitable[None]], scope: trio.CancelScope) -> None:
        """Run `job` inside `scope`, in the turn's context and the session's nursery.

        The scope is cancelled when the turn ends, and the job still starts if it already has.
        While a job runs the agent is waiting on us, so `idle_timeout` stands still.
        """


class SessionOwner(Protocol):
    """The session that the host answers for."""

    @property
    def name(self) -> str | None: ...

    @property
    def principal(self) -> str | None: ...

    @property
    def running_turn(self) -> RunningTurn | None: ...
