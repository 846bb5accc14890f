"""A line to an agent: reads come in batches, and writes never block."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol, cast

import trio

from .._util.groups import open_service_nursery
from .._util.lines import Lines, trimmed
from .._values.errors import ConnectionLost, HarnessError, LimitExceeded
from .._values.limits import MESSAGE_BYTES, MIB, UNSENT_BYTES

READ_SIZE = 65536
FLUSH_SECONDS = 0.1


class Transport(Protocol):
    """Carries whole JSON-RPC messages, as trio-jsonrpc's transports do.

    An exception from either method means that the connection is gone.
    """

    async def recv(self) -> bytes | str: ...

    async def send(self, data: bytes) -> None: ...


class Tap(Protocol):
    """Hears each line to and from one agent process, unmasked. No method may block."""

    def sent(self, line: bytes) -> None: ...

    def received(self, line: bytes) -> None: ...

    def ended(self, error: HarnessError) -> None:
        """The agent exited or hung up by itself."""


class Link:
    """The queue of writes that every kind of link has."""

    def __init__(self) -> None:
        self._unsent: deque[bytes | memoryview] = deque()
        self._unsent_bytes = 0
        self._has_unsent = trio.Event()
        self._all_sent = trio.Event()
        self._failure: HarnessError | None = None

    @property
    def broken(self) -> bool:
        """Whether nothing more can be sent, including what `send` was just given."""
        return self._failure is not None

    async def receive(self) -> list[bytes]:
        """The next messages. Raises `ConnectionLost` or `LimitExceeded` once the link is over."""
        raise NotImplementedError

    def send(self, data: bytes | memoryview) -> None:
        """Queue one line. If that fails, `receive` tells."""
        if self._unsent_bytes + len(data) > UNSENT_BYTES:
            self._fail(LimitExceeded(f"the agent has left {UNSENT_BYTES // MIB} MiB unread"))
        elif not self._failure:
            self._unsent.append(trimmed(data))
            self._unsent_bytes += len(data)
            if not self._has_unsent.is_set():
                self._all_sent = trio.Event()
                self._has_unsent.set()

    async def end_commands(self, variable: str, value: str, since: float, until: float) -> None:
        """Kill the descendants born in a span of `time.monotonic` that have a variable set."""

    async def _write(self, data: bytes | memoryview) -> int:
        """Write the start of `data`, and return how many bytes that was."""
        raise NotImplementedError

    def _interrupt_receive(self) -> None:
        raise NotImplementedError

    def _fail(self, error: HarnessError) -> None:
        self._failure = self._failure or error
        self._unsent.clear()
        self._interrupt_receive()

    @trio.lowlevel.enable_ki_protection
    async def _keep_writing(self) -> None:
        while True:
            await self._has_unsent.wait()
            await self._flush()
            self._all_sent.set()
            self._has_unsent = trio.Event()

    async def _flush(self) -> None:
        while self._unsent:
            data = self._unsent[0]
            try:
                written = await self._write(data)
            except Exception as error:
                return self._fail(_lost(error))
            if not self._failure:
                self._unsent_bytes -= written
                self._unsent.popleft()
                if written < len(data):
                    self._unsent.appendleft(memoryview(data)[written:])


class _PeerLink(Link):
    """A link to an agent that is not our child."""

    def __init__(self, peer: Transport | trio.abc.Stream) -> None:
        super().__init__()
        self._peer = peer
        self._lines = Lines(check_length)
        self._receiving = trio.CancelScope()

    async def receive(self) -> list[bytes]:
        if not self._failure:
            with trio.CancelScope() as self._receiving:
                try:
                    return await self._read()
                except Exception as error:
                    self._fail(_lost(error))
        assert self._failure
        raise self._failure

    async def _read(self) -> list[bytes]:
        if isinstance(self._peer, trio.abc.Stream):
            if data := await self._peer.receive_some(READ_SIZE):
                return self._lines.feed(bytes(data))
            raise ConnectionLost("the agent closed the connection")
        message = await self._peer.recv()
        check_length(len(message))
        return [message.encode(errors="replace") if isinstance(message, str) else message]

    async def _write(self, data: bytes | memoryview) -> int:
        if isinstance(self._peer, trio.abc.Stream):
            await self._peer.send_all(data)
        else:
            await self._peer.send(bytes(data[:-1]))
        return len(data)

    def _interrupt_receive(self) -> None:
        self._receiving.cancel()


class _TappedLink:
    def __init__(self, link: Link, tap: Tap) -> None:
        self._link = link
        self._tap = tap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def send(self, data: bytes | memoryview) -> None:
        self._link.send(data)
        if not self._link.broken:
            self._tap.sent(bytes(data))

    async def receive(self) -> list[bytes]:
        try:
            lines = await self._link.receive()
        except HarnessError as error:
            self._tap.ended(error)
            raise
        for line in lines:
            self._tap.received(line)
        return lines


def tapped(link: Link, tap: Tap) -> Link:
    return cast(Link, _TappedLink(link, tap))


def check_length(length: int) -> None:
    if length > MESSAGE_BYTES:
        raise LimitExceeded(f"the agent sent a message of over {MESSAGE_BYTES // MIB} MiB")


def _lost(error: Exception) -> HarnessError:
    if isinstance(error, HarnessError):
        return error
    return ConnectionLost(f"the connection to the agent broke ({type(error).__name__})")


@asynccontextmanager
async def open_peer_link(peer: Transport | trio.abc.Stream) -> AsyncIterator[Link]:
    link = _PeerLink(peer)
    async with open_service_nursery() as nursery:
        nursery.start_soon(link._keep_writing)
        yield link
        # The last cancels and answers. The writer finishes them: a send may not be restarted.
        if link._unsent:
            with trio.move_on_after(FLUSH_SECONDS):
                await link._all_sent.wait()
