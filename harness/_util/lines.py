"""Lines of bytes."""

from collections.abc import Callable


class Lines:
    """Splits a byte stream into lines, in linear time.

    `check` is given the length of a line as it grows, and raises to refuse it.
    """

    def __init__(self, check: Callable[[int], None] = lambda length: None) -> None:
        self._unfinished = bytearray()
        self._check = check

    def feed(self, data: bytes) -> list[bytes]:
        lines = data.split(b"\n")
        if self._unfinished:
            try:
                self._check(len(self._unfinished) + len(lines[0]))
            except Exception:
                self._unfinished.clear()
                raise
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = self.flush() + lines[0]
        self._unfinished += rest
        return lines

    def flush(self) -> bytes:
        line = bytes(self._unfinished)
        self._unfinished.clear()
        return line


def trimmed(line: bytes | memoryview) -> bytes:
    """A copy to keep: what orjson returns holds on to a buffer of 4 KiB or more."""
    return bytes(memoryview(line))
