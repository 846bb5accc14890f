"""Calls from any thread to the trio thread.

`TrioToken.run_sync_soon` takes a lock, which on Python 3.14 a Ctrl-C can leave held for good. This
takes none: each step is one atomic operation, and stopping after any of them does no harm.
"""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import trio


class Mailbox:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._closed = False

    def post(self, function: Callable[[], object]) -> bool:
        """Have `function` called on the trio thread, in order. False if it never will be."""
        self._calls.append(function)
        if self._closed:
            with suppress(ValueError):  # `close` has taken it.
                self._calls.remove(function)
                return False
        with suppress(OSError):  # It is ringing already, or has just been closed.
            self._bell.send(b"!")
        return True

    async def serve(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._ear)
            self._ear.recv(4096)
            for _ in range(len(self._calls)):
                self._calls.popleft()()

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._calls.popleft()()
        self._bell.close()
        self._ear.close()
