"""Serves an app with Hypercorn's trio connections, holding each one's socket.

`hypercorn.trio.serve` has two gaps. It accepts HTTP/2 even in the clear, where an aborted stream
leaves its client hanging. And its writes are shielded, so one caller who stops reading keeps it
from ever stopping.
"""

import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp

from .._util import checks
from .._util.aliases import Duration
from .._util.groups import open_service_nursery
from ._exchange import StreamAborted, logger

_STALL_MILLISECONDS = 60_000


async def serve(
    app: ASGIApp,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    until: Callable[[], Awaitable[object]] = trio.sleep_forever,
    shutdown_grace: Duration = 30,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve an app over HTTP/1.1, without lifespan events. `nursery.start` returns its URL.

    Once `until` returns, no request is accepted, and those under way have `shutdown_grace` to
    finish. After that, or at once if this is cancelled, every connection is cut.

    Raises:
        OSError: The address cannot be listened on.
    """
    grace = checks.seconds(shutdown_grace, "shutdown_grace", zero=True)
    server = _Server(app)
    listeners = await trio.open_tcp_listeners(port, host=host)
    address, port, *_ = listeners[0].socket.getsockname()
    async with open_service_nursery() as connections:
        try:
            async with open_service_nursery() as accepting:
                accepting.start_soon(server.accept, listeners, connections)
                task_status.started(
                    f"http://{f'[{address}]' if ':' in address else address}:{port}"
                )
                await until()
            with trio.move_on_after(grace):
                await server.drain()
        finally:
            for listener in listeners:
                listener.socket.close()
            for stream in server.streams:
                stream.socket.close()


class _Server:
    def __init__(self, app: ASGIApp) -> None:
        async def quiet(scope: Any, receive: Any, send: Any) -> None:
            with contextlib.suppress(StreamAborted):  # It is logged, and needs no traceback.
                await app(scope, receive, send)

        self.streams: dict[trio.SocketStream, trio.Event] = {}
        self._app = ASGIWrapper(quiet)
        self._context = WorkerContext(max_requests=None)
        self._config = Config.from_mapping(errorlog=logger, include_server_header=False)

    async def accept(self, listeners: list[trio.SocketListener], nursery: trio.Nursery) -> None:
        await trio.serve_listeners(self._handle, listeners, handler_nursery=nursery)

    async def drain(self) -> None:
        await self._context.terminated.set()  # Hypercorn now closes each connection once idle.
        while self.streams:
            await next(iter(self.streams.values())).wait()

    async def _handle(self, stream: trio.SocketStream) -> None:
        self.streams[stream] = trio.Event()
        try:
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux: drop a peer that takes nothing.
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_MILLISECONDS)
            state = ConnectionState({})
            await _Http1(self._app, self._config, self._context, state, stream).run()  # type: ignore[arg-type]
        except Exception:
            logger.exception("a connection failed")
        finally:
            self.streams.pop(stream).set()


class _Http1(TCPServer):
    async def _read_data(self) -> None:
        async def ignore_upgrade(request: object) -> None:
            pass

        # Hypercorn has no setting for this. A client that offers HTTP/2 goes on in HTTP/1.1.
        self.protocol.protocol._check_protocol = ignore_upgrade  # type: ignore[method-assign, union-attr]
        await super()._read_data()
