"""Finds the session that a message from an agent is for."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from .._util.aliases import Json
from .._values.errors import HarnessError
from .._values.limits import MIB
from .rpc import INVALID_PARAMS, METHOD_NOT_FOUND, Request, Route
from .sizes import size_of

_EARLY_BYTES = 16 * MIB


class Listener(Protocol):
    on_update: Route

    def on_request(self, request: Request) -> None: ...

    def on_lost(self, error: HarnessError) -> None: ...


class Router:
    """The `Handler` of one process's `Peer`."""

    def __init__(self, offers: Callable[[str], bool], notice: Callable[[str, str], None]) -> None:
        self.listeners: dict[str, Listener] = {}
        self._offers = offers
        self._notice = notice
        self._creating = 0  # Open calls that create a session.
        self._early: deque[tuple[str, Json, int]] = deque()  # Meanwhile, unknown sessions' updates.
        self._early_bytes = 0

    @contextmanager
    def creating(self) -> Iterator[None]:
        self._creating += 1
        try:
            yield
        finally:
            self._creating -= 1
            if not self._creating:
                self._early.clear()
                self._early_bytes = 0

    def early_updates(self, session_id: str) -> list[Json]:
        """What the agent sent for a session before the answer that names it."""
        return [update for id, update, _ in self._early if id == session_id]

    def on_request(self, request: Request) -> None:
        session_id = request.params.get("sessionId")
        if not self._offers(request.method):
            request.refuse(METHOD_NOT_FOUND, "Method not found")
        elif not isinstance(session_id, str):
            request.refuse(INVALID_PARAMS, "Invalid params: no sessionId")
        elif listener := self.listeners.get(session_id):
            listener.on_request(request)
        else:
            request.cancel()

    def on_notification(self, method: str, params: Json) -> None:
        session_id, update = str(params.get("sessionId")), params.get("update")
        if method == "session/update" and isinstance(update, dict) and "content" not in update:
            if self._creating:
                with suppress(ValueError):
                    self._early.append((session_id, update, size := size_of(params)))
                    self._early_bytes += size
                while self._early_bytes > _EARLY_BYTES:
                    self._early_bytes -= self._early.popleft()[2]
        elif method.startswith("_") and (listener := self.listeners.get(session_id)):
            listener.on_update(params | {"sessionUpdate": method})

    def on_stray_line(self, line: bytes) -> None:
        if text := line.decode(errors="replace").strip():
            self._notice(text, "info")
