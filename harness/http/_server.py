"""Serves an app until it is told to stop."""

import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import trio
from starlette.types import ASGIApp, Receive, Scope, Send

from .._util import checks
from .._util.aliases import Duration
from .._util.groups import open_service_nursery
from .._util.serving import Server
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

    async def quiet(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(StreamAborted):  # It is logged, and needs no traceback.
            await app(scope, receive, send)

    grace = checks.seconds(shutdown_grace, "shutdown_grace", zero=True)
    listeners = await trio.open_tcp_listeners(port, host=host)
    server = Server(quiet, listeners, _logged, errorlog=logger)
    # Linux: drop a peer that takes nothing. Each connection inherits this.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        for listener in listeners:
            listener.socket.setsockopt(socket.IPPROTO_TCP, option, _STALL_MILLISECONDS)
    address, port, *_ = listeners[0].socket.getsockname()
    async with open_service_nursery() as connections:
        async with open_service_nursery() as accepting:
            accepting.start_soon(server.accept, connections)
            task_status.started(f"http://{f'[{address}]' if ':' in address else address}:{port}")
            await until()
        with trio.move_on_after(grace):
            await server.drain()


@contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("a connection failed")
