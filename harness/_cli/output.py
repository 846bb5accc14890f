"""Standard output, written from a thread: a slow reader must not hold up timeouts or Ctrl-C."""

import os
import sys

import trio

_BACKLOG_CHARACTERS = 1 << 20


class Output:
    """Collects pieces of text, so that all that arrive together cost one write."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0
        self._written_to = trio.Event()
        self._flushing = trio.Lock()

    @property
    def is_full(self) -> bool:
        return self._size > _BACKLOG_CHARACTERS

    def write(self, text: str) -> None:
        self._pieces.append(text)
        self._size += len(text)
        self._written_to.set()

    async def flush(self) -> None:
        async with self._flushing:
            if self._size:
                data = "".join(self._pieces).encode(errors="replace")
                self._pieces, self._size = [], 0
                await trio.to_thread.run_sync(_write_all, data, abandon_on_cancel=True)

    async def keep_flushing(self) -> None:
        while True:
            await self._written_to.wait()
            self._written_to = trio.Event()
            await self.flush()


def _write_all(data: bytes) -> None:
    # Not through sys.stdout, whose lock an abandoned thread would hold as Python exits.
    left = memoryview(data)
    while left:
        left = left[os.write(sys.stdout.fileno(), left) :]
