"""One agent process: its start, its reader, and its end."""

import copy
import functools
import itertools
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import attrs
import trio

from .._acp import messages
from .._acp.routing import Listener, Router
from .._acp.rpc import Peer, Reply
from .._agents.base import Endpoint
from .._host import requests
from .._host.mcp import McpServers
from .._sandbox import open_confined
from .._transport.child import STOP_SECONDS, Command
from .._transport.link import Link, open_peer_link, tapped
from .._util.aliases import Json
from .._util.groups import open_service_nursery
from .._values.errors import (
    AgentError,
    AgentUnavailable,
    AuthRequired,
    ConnectionLost,
    HarnessError,
    LimitExceeded,
    UnsupportedOperation,
)
from .._values.info import Operation
from .._values.settings import Settings
from .._version import __version__
from .services import Services
from .view import ProcessKey

T = TypeVar("T")

TRANSIENT_PAUSES = (0.1, 0.4, 1.0, 2.0)

_numbers = itertools.count(1)


class AgentProcess:
    """Runs until the agent ends or `stop` is called. `on_change` hears of each change of state."""

    peer: Peer
    link: Link | None = None
    info: messages.Initialized | None = None
    error: HarnessError | None = None  # Why it is over.
    retired = False

    def __init__(
        self, key: ProcessKey, services: Services, on_change: Callable[["AgentProcess"], None]
    ) -> None:
        self.view = view = key.view
        self.number = next(_numbers)
        self.mcp = McpServers(view.settings, view.secrets, services.start_soon)
        wanted = view.runtime.client_capabilities(view.settings)
        self.capabilities = requests.capabilities(view.settings, wanted)
        self.router = Router(functools.partial(requests.offers, self.capabilities), self.notice)
        self._services = services
        self._on_change = on_change
        self._changed = trio.Event()
        self._life = trio.CancelScope()
        self._reading = trio.CancelScope()
        self._after_read: list[Callable[[], None]] = []

    @property
    def alive(self) -> bool:
        if self.error or (self.link and self.link.broken):
            return False
        return self.stops_at == math.inf or not self._reading.cancel_called  # Spares the clock.

    @property
    def offered(self) -> messages.Capabilities:
        assert self.info
        return self.info.agent_capabilities

    @property
    def version(self) -> str:
        return about.version if self.info and (about := self.info.agent_info) else ""

    @property
    def can_reattach(self) -> bool:
        return not self.info or any(map(self.offered.offers, (Operation.RESUME, Operation.LOAD)))

    @property
    def stops_at(self) -> float:
        return self._reading.deadline

    def stop_at(self, deadline: float) -> None:
        if not self._reading.cancel_called:
            self._reading.deadline = deadline

    def retire(self) -> None:
        """It finishes its running turns, and takes no more sessions."""
        self.retired = True
        self._on_change(self)

    def stop(self, why: str) -> None:
        self._end(ConnectionLost(why))

    def notice(self, text: str, severity: str = "warning") -> None:
        self._services.notice(self.view.secrets(text), severity)

    def start_soon(self, job: Callable[[], Awaitable[None]]) -> None:
        self._services.start_soon(job)

    def require(self, operation: Operation) -> None:
        if not self.offered.offers(operation):
            message = f"{self.view.runtime.id} does not offer {operation}"
            raise UnsupportedOperation(message, operation.value)

    async def run(self, key: ProcessKey, not_before: float, room: trio.Event | None) -> None:
        runtime, settings = self.view.runtime, self.view.settings
        try:
            if key.model:
                settings = attrs.evolve(settings, model=key.model)
            with self._life:
                if room is not None:
                    await room.wait()
                await trio.sleep_until(not_before)
                self._life.relative_deadline = settings.start_timeout
                async with (
                    runtime.connect(settings) as endpoint,
                    self._open(endpoint, settings) as link,
                ):
                    tap = runtime.tap(self.view.secrets)
                    await self._serve(link if tap is None else tapped(link, tap))
            self._fail(AgentUnavailable(f"no connection in {settings.start_timeout:g} s"))
        except Exception as error:
            self._fail(error)
        finally:
            self.stop("the client is closed")

    async def started(self) -> None:
        """Wait for `initialize`, and raise what went wrong if the process is over."""
        if not (self.info or self.error):
            await self._changed.wait()
        if self.error:
            raise copy.copy(self.error)

    async def ended(self) -> HarnessError:
        while not self.error:
            await self._changed.wait()
        return copy.copy(self.error)

    async def request(self, method: str, params: Json) -> Json:
        """Any call but a prompt."""
        return await self.ask(method, params, lambda result: result)

    async def insist(self, method: str, params: Json) -> Json:
        """As `request`, but a refusal that the runtime calls transient is tried again."""
        for pause in TRANSIENT_PAUSES:
            try:
                return await self.request(method, params)
            except AgentError as error:
                if not self.view.runtime.is_transient(error):
                    raise
            await trio.sleep(pause)
        return await self.request(method, params)

    async def ask(self, method: str, params: Json, read: Callable[[Json], T]) -> T:
        """As `request`, but the reader calls `read` with the result, before the next line."""
        done = trio.Event()
        replies: list[T | Exception] = []

        def on_reply(reply: Reply) -> None:
            try:
                replies.append(reply if isinstance(reply, HarnessError) else read(reply))
            except Exception as error:
                replies.append(error)
            done.set()

        limit = self.view.settings.start_timeout
        id = self.peer.call(method, params, on_reply)
        try:
            with trio.move_on_after(limit):
                await done.wait()
        finally:
            self.peer.forget(id)
        if not replies:
            self.retire()  # It may yet act on the call, and we would not know.
            raise AgentUnavailable(f"{self.view.runtime.id} did not answer {method} in {limit:g} s")
        if isinstance(replies[0], Exception):
            raise replies[0]
        return replies[0]

    def listen(self, session_id: str, listener: Listener) -> None:
        if session_id in self.router.listeners:
            raise AgentUnavailable(f"the agent gave two sessions the id {session_id!r}")
        self.router.listeners[session_id] = listener
        self.peer.routes[session_id] = listener.on_update

    def stop_listening(self, session_id: str) -> None:
        del self.router.listeners[session_id], self.peer.routes[session_id]

    def after_read(self, step: Callable[[], None]) -> None:
        """Have the reader take a step once it has dispatched the lines that it has read."""
        self._after_read.append(step)

    def _open(self, endpoint: Endpoint, settings: Settings) -> AbstractAsyncContextManager[Link]:
        if isinstance(endpoint, Command):
            self.view.secrets.add_variables(endpoint.env)
            return open_confined(endpoint, settings, self.view.secrets)
        return open_peer_link(endpoint)

    async def _serve(self, link: Link) -> None:
        if self.error:
            return
        self.link, self.peer = link, Peer(link.send, self.router, self.view.secrets)
        self._life.deadline = math.inf
        messages.warm_up()
        async with open_service_nursery() as nursery:
            nursery.start_soon(self._initialize)
            with self._reading:
                try:
                    while True:
                        self.peer.feed(await link.receive())
                        while self._after_read:
                            self._after_read.pop()()
                except RecursionError:
                    self._fail(LimitExceeded("the agent sent a message that is nested too deeply"))
                except Exception as error:
                    self._fail(error)
            self.stop("the agent was idle, and was stopped")

    @trio.lowlevel.enable_ki_protection
    async def _initialize(self) -> None:
        hello = {
            "protocolVersion": messages.PROTOCOL_VERSION,
            "clientCapabilities": self.capabilities,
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
        if not self.error:
            self.info = info
            self._announce()

    def _fail(self, cause: Exception) -> None:
        if self.error:
            return
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        told = self.view.secrets(str(cause) if isinstance(cause, HarnessError) else repr(cause))
        if not self.info and not isinstance(cause, AuthRequired):
            step = " at initialize" if self.link and "initialize" not in told else ""
            name = self.view.runtime.id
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
        self._life.deadline = trio.current_time() + (STOP_SECONDS + 2 if self.link else 0)
        if self.link:
            self.peer.close(error)
        for listener in list(self.router.listeners.values()):
            listener.on_lost(copy.copy(error))
        self.mcp.close()
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = trio.Event()
        self._on_change(self)
