"""One agent process: its start, its reader, and its end."""

import copy
import itertools
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import attrs
import trio

from .._acp import messages
from .._acp.rpc import INVALID_PARAMS, METHOD_NOT_FOUND, Peer, Reply, Request, Route
from .._agents.base import Endpoint
from .._host import requests
from .._sandbox import open_confined
from .._transport.child import STOP_SECONDS, Command
from .._transport.link import Link, open_peer_link, tapped
from .._util.aliases import Json
from .._util.groups import open_service_nursery
from .._values.errors import (
    AgentUnavailable,
    AuthRequired,
    ConnectionLost,
    HarnessError,
    LimitExceeded,
)
from .._values.settings import Settings
from .._version import __version__
from .services import Services

_EARLY_UPDATES = 64
_numbers = itertools.count(1)


class Listener(Protocol):
    on_update: Route

    def on_request(self, request: Request) -> None: ...


class AgentProcess:
    """Runs until the agent ends or `stop` is called. `on_change` hears of each change of state."""

    peer: Peer
    link: Link
    info: messages.Initialized | None = None
    error: HarnessError | None = None  # Why it is over.
    last_calls = 0  # How many calls were open when it ended.

    def __init__(
        self, services: Services, on_change: Callable[["AgentProcess"], None], model: str | None
    ) -> None:
        self.number = next(_numbers)
        self.gone = trio.Event()
        self.retired = False
        self.start_failed = False
        self.after_read: list[Callable[[], None]] = []  # For the reader, when a read is dispatched.
        self._services = services
        self._on_change = on_change
        self._model = model  # In place of the setting.
        self._ready = trio.Event()
        self._ended = trio.Event()
        self._life = trio.CancelScope()
        self._reading = trio.CancelScope()
        self._connected = False
        wanted = services.runtime.client_capabilities(services.settings)
        self._offered = requests.capabilities(services.settings, wanted)
        self._listeners: dict[str, Listener] = {}
        self._creating = 0  # Open calls that create a session.
        self._early: dict[str, list[Json]] = {}  # Meanwhile, the updates for unknown sessions.

    @property
    def usable(self) -> bool:
        return self.alive and not self.retired

    @property
    def alive(self) -> bool:
        return not (self._reading.cancel_called or (self._connected and self.link.broken))

    @property
    def stops_at(self) -> float:
        return self._reading.deadline

    def stop_at(self, deadline: float) -> None:
        self._reading.deadline = deadline

    def retire(self) -> None:
        """It is suspect: it finishes its running turns, and takes no more sessions."""
        self.retired = True
        self._on_change(self)

    def stop(self, why: str) -> None:
        self._end(ConnectionLost(why))

    async def run(self, not_before: float, predecessor: "AgentProcess | None") -> None:
        runtime, settings = self._services.runtime, self._services.settings
        try:
            if self._model:
                settings = attrs.evolve(settings, model=self._model)
            with self._life:
                if predecessor:
                    await predecessor.gone.wait()
                await trio.sleep_until(not_before)
                self._life.relative_deadline = settings.start_timeout
                async with (
                    runtime.connect(settings) as endpoint,
                    self._open(endpoint, settings) as link,
                ):
                    tap = runtime.tap(self._services.secrets)
                    await self._serve(tapped(link, tap) if tap else link)
            self._fail(AgentUnavailable(f"no connection in {settings.start_timeout:g} s"))
        except Exception as error:
            self._fail(error)
        finally:
            self.stop("the client is closed")
            self.gone.set()

    async def started(self) -> messages.Capabilities:
        """Wait for `initialize`, and raise what went wrong if the process is over."""
        if not self._ready.is_set():
            await self._ready.wait()
        if self.error:
            raise copy.copy(self.error)
        assert self.info
        return self.info.agent_capabilities

    async def ended(self) -> HarnessError:
        await self._ended.wait()
        assert self.error
        return copy.copy(self.error)

    async def request(
        self, method: str, params: Json, on_result: Callable[[Json], None] | None = None
    ) -> Json:
        """Any call but a prompt. The reader calls `on_result` before it reads the next line."""
        done = trio.Event()
        reply: Reply = {}

        def on_reply(received: Reply) -> None:
            nonlocal reply
            reply = received
            if on_result and isinstance(received, dict):
                try:
                    on_result(received)
                except HarnessError as error:
                    reply = error
            done.set()

        limit = self._services.settings.start_timeout
        id = self.peer.call(method, params, on_reply)
        self._creating += method == "session/new"
        try:
            with trio.move_on_after(limit):
                await done.wait()
        finally:
            self.peer.forget(id)
            self._creating -= method == "session/new"
            if not self._creating:
                self._early.clear()
        if not done.is_set():
            self.retire()  # It may yet act on the call, and we would not know.
            name = self._services.runtime.id
            raise AgentUnavailable(f"{name} did not answer {method} in {limit:g} s")
        if isinstance(reply, HarnessError):
            raise reply
        return reply

    def listen(self, session_id: str, listener: Listener) -> None:
        if session_id in self._listeners:
            raise AgentUnavailable(f"the agent gave two sessions the id {session_id!r}")
        self._listeners[session_id] = listener
        self.peer.routes[session_id] = listener.on_update

    def early_updates(self, session_id: str) -> list[Json]:
        """What the agent sent for a session before the answer that names it."""
        return self._early.pop(session_id, [])

    def stop_listening(self, session_id: str) -> None:
        del self._listeners[session_id], self.peer.routes[session_id]

    def on_request(self, request: Request) -> None:
        session_id = request.params.get("sessionId")
        if not requests.offers(self._offered, request.method):
            request.refuse(METHOD_NOT_FOUND, "Method not found")
        elif not isinstance(session_id, str):
            request.refuse(INVALID_PARAMS, "Invalid params: no sessionId")
        elif listener := self._listeners.get(session_id):
            listener.on_request(request)
        else:
            request.cancel()

    def on_notification(self, method: str, params: Json) -> None:
        session_id, update = str(params.get("sessionId")), params.get("update")
        if method == "session/update" and isinstance(update, dict) and "content" not in update:
            if self._creating:
                if len(self._early) > 2 * self._creating + _EARLY_UPDATES:
                    del self._early[next(iter(self._early))]
                if len(heard := self._early.setdefault(session_id, [])) < _EARLY_UPDATES:
                    heard.append(update)
        elif method.startswith("_") and (listener := self._listeners.get(session_id)):
            listener.on_update(params | {"sessionUpdate": method})

    def on_stray_line(self, line: bytes) -> None:
        if text := line.decode(errors="replace").strip():
            self._services.notice(text, "info")

    def _open(self, endpoint: Endpoint, settings: Settings) -> AbstractAsyncContextManager[Link]:
        if isinstance(endpoint, Command):
            self._services.secrets.add_variables(endpoint.env)
            return open_confined(endpoint, settings, self._services.secrets)
        return open_peer_link(endpoint)

    async def _serve(self, link: Link) -> None:
        if self.error:
            return
        self.link = link
        self.peer = Peer(link.send, self, self._services.secrets)
        self._connected = True
        self._life.deadline = float("inf")
        messages.warm_up()
        async with open_service_nursery() as nursery:
            nursery.start_soon(self._initialize)
            with self._reading:
                try:
                    while True:
                        self.peer.feed(await link.receive())
                        while self.after_read:
                            self.after_read.pop()()
                except RecursionError:
                    self._fail(LimitExceeded("the agent sent a message that is nested too deeply"))
                except Exception as error:
                    self._fail(error)
            self.stop("the agent was idle, and was stopped")

    @trio.lowlevel.enable_ki_protection
    async def _initialize(self) -> None:
        hello = {
            "protocolVersion": messages.PROTOCOL_VERSION,
            "clientCapabilities": self._offered,
            "clientInfo": {"name": "trio-acp-harness", "version": __version__},
        }
        try:
            info = messages.read(await self.request("initialize", hello), messages.Initialized)
            if info.protocol_version != messages.PROTOCOL_VERSION:
                raise AgentUnavailable(
                    f"it answered initialize with protocol version {info.protocol_version}, "
                    f"and only {messages.PROTOCOL_VERSION} was offered"
                )
        except Exception as error:
            return self._fail(error)
        self.info = info
        self._ready.set()
        self._on_change(self)

    def _fail(self, cause: Exception) -> None:
        if self.error:
            return
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        self.start_failed = self.info is None
        told = self._services.secrets(
            str(cause) if isinstance(cause, HarnessError) else repr(cause)
        )
        if self.start_failed and not isinstance(cause, AuthRequired):
            step = " at initialize" if self._connected and "initialize" not in told else ""
            name = self._services.runtime.id
            error: HarnessError = AgentUnavailable(f"{name} could not start{step}: {told}")
            error.__cause__ = cause if isinstance(cause, HarnessError) else None
        elif isinstance(cause, HarnessError):
            error = cause
        else:
            error = ConnectionLost(f"the connection to the agent failed: {told}")
        self._end(error)

    def _end(self, error: HarnessError) -> None:
        if self.error:
            return
        self.error = error
        self._reading.cancel()
        # The link flushes and stops in order. Before there is one, there is nothing to wait for.
        self._life.deadline = trio.current_time() + (STOP_SECONDS + 2 if self._connected else 0)
        if self._connected:
            self.last_calls = self.peer.open_calls
            self.peer.close(error)
        self._ready.set()
        self._ended.set()
        self._on_change(self)
