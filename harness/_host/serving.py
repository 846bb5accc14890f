"""What we do for the agent during one prompt: each request or tool call is a task and a scope."""

import contextvars
import functools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import trio

from .._acp.rpc import INTERNAL_ERROR, Request, RequestError
from .._acp.seen_ids import SeenIds
from .._acp.sizes import size_of
from .._acp.tool_calls import ToolCalls
from .._util.groups import start_in
from .._values.errors import LimitExceeded
from .._values.limits import OPEN_REQUESTS
from .._values.policy import PermissionRequest
from .owner import RunningTurn
from .requests import Host

logger = logging.getLogger("harness")


class Ledger(Protocol):
    """What a turn keeps count of."""

    refused: list[PermissionRequest]
    tool_calls: ToolCalls

    def hold(self, size: int) -> None: ...

    def heard(self, *, more_jobs: int) -> None: ...


class Serving(RunningTurn):
    def __init__(
        self,
        host: Host,
        ledger: Ledger,
        ids: SeenIds,
        nursery: trio.Nursery,
        context: contextvars.Context,
    ) -> None:
        self.refused, self.tool_calls = ledger.refused, ledger.tool_calls
        self._host = host
        self._ledger = ledger
        self._ids = ids
        self._start = functools.partial(start_in, nursery, context)
        self._requests: set[Request] = set()
        self._scopes: set[trio.CancelScope] = set()
        self._stopped = False

    def serve(self, request: Request) -> bool:
        """False if it is not this turn's to answer. Raises `LimitExceeded`."""
        if len(self._requests) >= OPEN_REQUESTS:
            raise LimitExceeded(f"the agent has over {OPEN_REQUESTS} requests open")
        with suppress(KeyError, TypeError):
            if self._ids.is_old(request.params["toolCall"]["toolCallId"]):
                return False
        try:
            self._ledger.hold(size := size_of(request.params))
        except ValueError:
            return False
        self._requests.add(request)
        self.start_task(functools.partial(self._answer, request, size), request.scope)
        return True

    def stop(self) -> None:
        """Answer each open request now, and cancel every task."""
        self._stopped = True
        for request in self._requests:
            request.cancel()
        for scope in self._scopes:
            scope.cancel()

    def start_task(self, job: Callable[[], Awaitable[None]], scope: trio.CancelScope) -> None:
        self._scopes.add(scope)
        if self._stopped:
            scope.cancel()
        self._ledger.heard(more_jobs=1)
        self._start(functools.partial(self._run, job, scope))

    async def _run(self, job: Callable[[], Awaitable[None]], scope: trio.CancelScope) -> None:
        try:
            with scope:
                await job()
        except Exception:
            logger.exception("a task of a turn failed")
        finally:
            self._scopes.discard(scope)
            self._ledger.heard(more_jobs=-1)

    async def _answer(self, request: Request, size: int) -> None:
        refusals = len(self.refused)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            request.answer(await self._host.answer(self, request.method, request.params))
        except RequestError as error:
            request.refuse(error.code, str(error))
        except Exception:
            logger.exception("answering %s failed", request.method)
            request.refuse(INTERNAL_ERROR, "Internal error")
        finally:
            self._requests.discard(request)
            request.cancel()
            if len(self.refused) == refusals:  # The turn keeps a refused one.
                self._ledger.hold(-size)
