"""A private HTTP server on 127.0.0.1, on which knowing a route is the only way in."""

import math
import signal
import socket
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from logging import getLogger
from typing import Protocol

import attrs
import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .._util.asgi import draining
from .._util.serving import CONNECTION, Server
from .._values.errors import TurnCancelled
from .._values.secrets import Secrets, new_route

logger = getLogger("harness")

_FIRST_BYTE_SECONDS = 30


class App(Protocol):
    """What stands behind a route."""

    def running(self) -> AbstractAsyncContextManager[object]:
        """A block that lasts as long as the route."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...


@attrs.define(eq=False, repr=False)
class _Route:
    key: object
    app: App
    path: str = attrs.Factory(new_route)
    holders: int = 0
    connections: set[trio.CancelScope] = attrs.Factory(set)
    ready: trio.Event = attrs.Factory(trio.Event)
    ended: trio.Event = attrs.Factory(trio.Event)


class Loopback:
    """Listens from the first `hold` until `close`."""

    def __init__(
        self, secrets: Secrets, start_service: Callable[[Callable[[], Awaitable[None]]], None]
    ) -> None:
        self._secrets = secrets
        self._start_service = start_service
        self._by_key: dict[object, _Route] = {}
        self._by_path: dict[str, _Route] = {}
        self._held: dict[object, list[_Route]] = {}
        self._life = trio.CancelScope()
        self._port = 0

    async def hold(self, key: object, holder: object, make_app: Callable[[], App]) -> str:
        """The URL of the route for `key`, which stays open until its last holder is released."""
        if self._life.cancel_called:
            raise TurnCancelled("the client was closed")
        if not self._port:
            self._listen()
        if not (route := self._by_key.get(key)):
            route = _Route(key, make_app())
            self._by_key[key] = self._by_path[route.path] = route
            self._start_service(partial(self._keep, route))
        route.holders += 1
        self._held.setdefault(holder, []).append(route)
        await route.ready.wait()
        return f"http://127.0.0.1:{self._port}{route.path}"

    def release(self, holder: object) -> None:
        """Let go of a holder's routes. One that nobody holds drops its requests, and is a 404."""
        for route in self._held.pop(holder, ()):
            route.holders -= 1
            if not route.holders:
                del self._by_key[route.key], self._by_path[route.path]
                for connection in route.connections:
                    connection.cancel()
                route.ended.set()

    def close(self) -> None:
        self._life.cancel()
        for holder in list(self._held):
            self.release(holder)

    async def _keep(self, route: _Route) -> None:
        with self._contained():
            async with route.app.running():
                route.ready.set()
                await route.ended.wait()
        route.ready.set()

    def _listen(self) -> None:
        async def serve() -> None:
            with self._life, self._contained():
                await server.accept()

        listening = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._port = listening.getsockname()[1]
        server = Server(
            self._dispatch,
            [trio.SocketListener(trio.socket.from_stdlib_socket(listening))],
            self._contained,
            errorlog=None,  # The access log, which would hold the routes, is off already.
            keep_alive_timeout=_FIRST_BYTE_SECONDS,
            # A connection costs little here, and one never reused cannot time out under a POST.
            keep_alive_max_requests=1,
        )
        self._start_service(serve)

    @trio.lowlevel.enable_ki_protection
    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: trio.CancelScope = scope[CONNECTION]
        read, answer = draining(receive, send, math.inf)
        if scope["type"] != "http":
            return connection.cancel()
        if not (route := self._by_path.get(scope["path"])):
            return await Response(status_code=404)(scope, read, answer)
        route.connections.add(connection)
        try:
            with self._contained():
                await route.app(scope, read, answer)
        finally:
            route.connections.discard(connection)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Keep what goes wrong in a library's tasks from ending the client."""
        try:
            yield
        except* KeyboardInterrupt:
            # From protected code it goes to the application's main task, which stops us in order.
            signal.raise_signal(signal.SIGINT)
        except* Exception:
            logger.error("serving MCP failed:\n%s", self._secrets(traceback.format_exc()))
