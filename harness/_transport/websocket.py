"""trio-jsonrpc's WebSocket transport, fitted to ACP. Only imported with the `remote` extra."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from typing import Any

import trio
import trio_websocket  # type: ignore[import-untyped]
from trio_jsonrpc.transport import TransportClosed  # type: ignore[import-untyped]
from trio_jsonrpc.transport.ws import WebSocketTransport  # type: ignore[import-untyped]

from .._util.forks import keep_socket_from_forks
from .._util.groups import open_service_nursery
from .._values.errors import (
    AgentUnavailable,
    AuthRequired,
    ConnectionLost,
    HarnessError,
    LimitExceeded,
)
from .._values.limits import MESSAGE_BYTES, MIB
from .link import Transport

PING_SECONDS = 20.0  # Within the idle limits of common proxies.
PONG_SECONDS = 60.0
_CLOSE_SECONDS = 0.5
_MESSAGE_TOO_BIG = 1009


class TextFrames:
    """ACP goes in text frames, and trio-jsonrpc would send bytes as binary ones."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._socket = transport._ws  # Only it knows why it closed.

    async def recv(self) -> bytes:
        try:
            message: str | bytes = await self._transport.recv()
        except TransportClosed:
            raise self._why_closed() from None
        # As bytes, since the socket counts its limit in characters.
        return message.encode() if isinstance(message, str) else message

    async def send(self, data: bytes) -> None:
        try:
            await self._transport.send(data.decode())
        except TransportClosed:
            raise self._why_closed() from None

    def _why_closed(self) -> HarnessError:
        code = self._socket.closed.code if self._socket.closed else 1006
        if code == _MESSAGE_TOO_BIG:
            return LimitExceeded(
                f"a message was over {MESSAGE_BYTES // MIB} MiB, or over the server's own limit"
            )
        return ConnectionLost(f"the WebSocket closed with code {int(code)}")


@asynccontextmanager
async def open_websocket(
    host: str,
    port: int,
    tls: ssl.SSLContext | None,
    authority: str,
    target: str,
    headers: Mapping[str, str],
) -> AsyncIterator[Transport]:
    # We dial, because trio-websocket would log the URL's query and leak the socket on a failure.
    stream = await _dial(host, port, tls)
    socket = None

    async def read(reader: Callable[[], Awaitable[None]]) -> None:
        # Left alone, a handshake that is cut off waits for ever, and a garbled one raises noise.
        try:
            await reader()
        except trio_websocket.ConnectionRejected as rejection:
            raise _rejected(rejection.status_code) from None
        except Exception:
            if socket:
                raise
        if not socket:
            raise AgentUnavailable(
                "the WebSocket handshake failed: check the URL's scheme and port"
            )

    try:
        async with open_service_nursery() as nursery:
            socket = await trio_websocket.wrap_client_stream(
                SimpleNamespace(start_soon=lambda reader: nursery.start_soon(read, reader)),
                stream,
                authority,
                target,
                extra_headers=[
                    (name.encode(), text.strip().encode()) for name, text in headers.items()
                ],
                max_message_size=MESSAGE_BYTES,
            )
            nursery.start_soon(_keep_alive, socket)
            yield TextFrames(WebSocketTransport(socket))
            with trio.move_on_after(_CLOSE_SECONDS):
                await socket.aclose()
    finally:
        await trio.aclose_forcefully(stream)


def _rejected(status: int) -> HarnessError:
    message = f"the server answered the WebSocket handshake with HTTP {status}"
    if status in (401, 403):
        return AuthRequired(f"{message}: check the credentials", status)
    return AgentUnavailable(message)


async def _dial(host: str, port: int, tls: ssl.SSLContext | None) -> trio.abc.Stream:
    try:
        plain = await trio.open_tcp_stream(host, port)
        keep_socket_from_forks(plain.socket)
        if not tls:
            return plain
        stream = trio.SSLStream(plain, tls, server_hostname=host, https_compatible=True)
        try:
            await stream.do_handshake()
        except BaseException:
            await trio.aclose_forcefully(stream)
            raise
    except (OSError, trio.BrokenResourceError) as error:
        cause = error.__cause__ or error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise AgentUnavailable(f"connecting failed: {cause}") from None
    return stream


async def _keep_alive(socket: Any) -> None:
    """A link that drops in silence would otherwise be found only by a turn's timeout."""
    with suppress(trio_websocket.ConnectionClosed):
        while True:
            await trio.sleep(PING_SECONDS)
            with trio.move_on_after(PONG_SECONDS) as waiting:
                await socket.ping()
            if waiting.cancelled_caught:
                await trio.aclose_forcefully(socket)
