"""Keeps git from taking the files that it cannot see for deleted.

When the workspace is a subfolder of a repository, bubblewrap leaves out the rest of the work tree.
Git is then shown a copy of the index, in which those files are marked "assume unchanged".
"""

import re
import struct
from pathlib import Path

from .reach import text_of

_ASSUME_UNCHANGED, _EXTENDED = 0x80, 0x40  # In the first byte of an entry's flags.
_MTIME, _SIZE, _STAT_BYTES = 8, 36, 40


def unchanged_outside(index: Path, common: Path, folder: bytes) -> bytes | None:
    """The index for one who sees only this folder, or None if it has a form that is not known."""
    if any(index.parent.glob("sharedindex.*")):
        return None
    is_sha256 = re.search(r"objectformat *= *sha256", text_of(common / "config"), re.IGNORECASE)
    try:
        data, written = bytearray(index.read_bytes()), int(index.stat().st_mtime)
        signature, version, count = struct.unpack_from(">4sII", data)
        if signature != b"DIRC" or version not in (2, 3, 4):
            return None
        entry, name = 12, b""
        for _ in range(count):
            flags = entry + _STAT_BYTES + (32 if is_sha256 else 20)
            start, kept = flags + (4 if data[flags] & _EXTENDED else 2), b""
            if version == 4:
                start, dropped = _number(data, start)
                kept = name[: len(name) - dropped]
            end = data.index(0, start)
            name = kept + data[start:end]
            if not name.startswith(folder):
                data[flags] |= _ASSUME_UNCHANGED
            elif struct.unpack_from(">I", data, entry + _MTIME)[0] >= written:
                # Git compares the text of a file that is as new as the index. The copy is newer.
                data[entry + _SIZE : entry + _STAT_BYTES] = bytes(4)
            entry = end + 1 if version == 4 else entry + ((end - entry + 8) & ~7)
    except (OSError, ValueError, IndexError, struct.error):
        return None
    return bytes(data)


def _number(data: bytearray, at: int) -> tuple[int, int]:
    """Where a number of varying length ends, and its value."""
    value = data[at] & 0x7F
    while data[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | data[at] & 0x7F
    return at + 1, value
