"""Text for a terminal: ours may be styled, and an agent's cannot control it."""

import os
import re
import sys
from collections.abc import Sequence

BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "31", "32", "33"

_LINE_CHARACTERS = 200
# C0 and C1 controls except tab and newline, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text`, with each control character spelled out, as in `\\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """The start of `text`, printable and on one line."""
    start = printable(" ".join(text[:_LINE_CHARACTERS].split()))
    return f"{start}…" if len(text) > _LINE_CHARACTERS else start


def styled(text: str, style: str) -> str:
    if not style or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[{style}m{text}\x1b[0m" if sys.stdout.isatty() else text


def table(rows: Sequence[Sequence[str | None]]) -> str:
    """Rows in aligned columns, each ending in a newline. None is a dash."""
    cells = [[one_line(cell or "-") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)
