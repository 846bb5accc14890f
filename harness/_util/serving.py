"""Serves an ASGI app over HTTP/1.1. Hypercorn speaks the HTTP, but the sockets are ours.

Its own `serve` lets one connection's error end all of them. Its writes ignore cancellation, so one
caller who stops reading keeps it from ever stopping: only closing the socket ends one. And it
accepts HTTP/2 even in the clear, where an aborted stream leaves its client hanging.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Any

import h11
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from .asgi import Receive, Scope, Send
from .forks import keep_socket_from_forks
from .groups import open_service_nursery

CONNECTION = "harness.connection"
"""In a request's scope: the cancel scope that cuts its connection."""

_READ_AHEAD_BYTES = 2**20


class Server:
    """Each connection runs inside `contained()`. The keywords are Hypercorn's settings."""

    def __init__(
        self,
        app: Callable[[Scope, Receive, Send], Awaitable[None]],
        listeners: list[trio.SocketListener],
        contained: Callable[[], AbstractContextManager[object]] = nullcontext,
        **settings: object,
    ) -> None:
        self._app = app
        self._listeners = listeners
        self._contained = contained
        self._config = Config.from_mapping(settings, include_server_header=False)
        self._context = WorkerContext(max_requests=None)
        self._open: set[trio.Event] = set()
        for listener in listeners:
            keep_socket_from_forks(listener.socket)

    async def accept(self, connections: trio.Nursery | None = None) -> None:
        """Cancelling this closes the listeners. Connections are cut with their nursery."""
        await trio.serve_listeners(self._serve, self._listeners, handler_nursery=connections)

    async def drain(self) -> None:
        """Wait for the requests under way."""
        await self._context.terminated.set()  # Hypercorn now closes each connection once idle.
        while self._open:
            await next(iter(self._open)).wait()

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, stream: trio.SocketStream) -> None:
        def app(scope: Any, receive: Any, send: Any) -> Awaitable[None]:
            return self._app({**scope, CONNECTION: nursery.cancel_scope}, receive, send)

        async def speak_http() -> None:
            # The stream is annotated as a TLS one, though it need not be.
            await _Http1(ASGIWrapper(app), self._config, self._context, {}, stream).run()  # type: ignore[arg-type]
            nursery.cancel_scope.cancel()

        keep_socket_from_forks(stream.socket)
        self._open.add(closed := trio.Event())
        try:
            with self._contained():
                async with trio.open_nursery() as nursery:
                    with closing(stream.socket):  # Unlike its own `with`, this wakes a writer.
                        nursery.start_soon(speak_http)
                        await trio.sleep_forever()
        finally:
            self._open.remove(closed)
            closed.set()


class _Http1(TCPServer):
    """Hypercorn has no setting for what this changes."""

    async def _read_data(self) -> None:
        http: Any = self.protocol.protocol
        parser, answered = http.connection, http.can_read.wait
        next_event = parser.next_event

        async def ignore_upgrade(request: object) -> None:
            """A client that offers HTTP/2 goes on in HTTP/1.1."""

        async def pause() -> None:
            """Once bytes follow a request, Hypercorn stops reading, and would miss a hang-up."""
            early = len(parser.trailing_data[0])

            async def read_ahead() -> None:
                nonlocal early
                async for data in self.stream:
                    if (early := early + len(data)) <= _READ_AHEAD_BYTES:
                        parser.receive_data(data)
                raise trio.BrokenResourceError

            async with open_service_nursery() as nursery:
                nursery.start_soon(read_ahead)
                await answered()
            if early > _READ_AHEAD_BYTES:  # What was dropped must be sent on a new connection.
                await self._close()
                raise trio.ClosedResourceError

        http._check_protocol, http.can_read.wait = ignore_upgrade, pause
        # After a connection's last request, h11 would take such bytes for an error.
        parser.next_event = lambda: (
            h11.PAUSED if parser.their_state is h11.MUST_CLOSE else next_event()
        )
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            return await super()._read_data()
        await self.protocol.handle(Closed())
