"""A turn's text as server-sent events."""

import math

import trio
from starlette.types import Receive, Send

from .. import Failed, Text, Turn
from .._util.asgi import watching_for_hang_up

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the text back.
]
_KEEP_ALIVE = b": keep-alive\n\n"
_BATCH_CHARS = 64 * 1024


class EventStream:
    """One task gathers text while another writes, so whatever queued up goes out as one event.

    The gathering pauses at a full batch. A slow reader's backlog therefore stays in the turn,
    which has a limit for it.

    Attributes:
        started: Whether the headers have gone out.
    """

    def __init__(self, turn: Turn, keep_alive: float) -> None:
        self.started = False
        self._turn = turn
        self._keep_alive = keep_alive
        self._texts: list[str] = []
        self._chars = 0
        self._ended = False
        self._after_cr = False
        self._news = trio.Event()
        self._taken = trio.Event()

    async def run(self, receive: Receive, send: Send) -> None:
        """Raises the cause of a failed turn, or `HungUp`."""
        # A write can block beyond cancellation, and the turn must not wait for it.
        async with watching_for_hang_up(receive, self._turn.cancel) as nursery:
            nursery.start_soon(self._gather)
            while self._texts or not self._ended:
                if not self._texts:
                    self._news = trio.Event()
                    with trio.move_on_after(self._keep_alive if self.started else math.inf):
                        await self._news.wait()
                if self._texts or not self._ended:
                    await self._write(send, self._take() if self._texts else _KEEP_ALIVE)
        if isinstance(self._turn.outcome, Failed):
            raise self._turn.outcome.cause
        await self._write(send, b"", more=False)

    async def _gather(self) -> None:
        async for event in self._turn:
            if type(event) is Text and event.text:
                self._texts.append(event.text)
                self._chars += len(event.text)
                if len(self._texts) == 1:
                    self._news.set()
                if self._chars >= _BATCH_CHARS:
                    self._taken = trio.Event()
                    await self._taken.wait()
        self._ended = True
        self._news.set()

    def _take(self) -> bytes:
        text = "".join(self._texts)
        self._texts, self._chars = [], 0
        self._taken.set()
        # The format has no way to carry a CR, so each kind of line end becomes one LF.
        split_pair, self._after_cr = self._after_cr, text.endswith("\r")
        data = (text.removeprefix("\n") if split_pair else text).encode()
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return b"data: %b\n\n" % data.replace(b"\n", b"\ndata: ") if data else b""

    async def _write(self, send: Send, data: bytes, *, more: bool = True) -> None:
        if not self.started:
            self.started = True
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await send({"type": "http.response.body", "body": data, "more_body": more})
