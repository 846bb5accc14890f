"""Counts the values in JSON without decoding it: each can cost a hundred times its bytes."""

import re

_STEP = 2**16
_CONTAINER = re.compile(rb"\s*+[\[{]")


def has_more_values(data: bytes, limit: int) -> bool:
    """Whether there are over `limit` values, keys included. It takes linear time and little memory.

    Every value but the outermost follows a comma, a colon or the bracket that opens its container.
    """
    if not _CONTAINER.match(data):
        return False
    values, quotes, escape, last = 1, 0, b"", b""
    for start in range(0, len(data), _STEP):
        piece = escape + data[start : start + _STEP]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        ends_in_string = (quotes + len(parts) - 1) % 2
        # What is outside the strings, with a quote left in the place of each.
        bare = b'"'.join(parts[quotes % 2 :: 2]).translate(None, b" \t\r\n") + b'"' * ends_in_string
        quotes += len(parts) - 1
        values += len(bare) - len(bare.translate(None, b",:[{"))
        bare = last + bare
        values -= bare.count(b"[]") + bare.count(b"{}")
        last = bare[-1:]
        # The last bracket may yet prove empty. Strings with nothing between them are counted too.
        if max(values - (last in (b"[", b"{")), quotes // 2) > limit:
            return True
    return False
