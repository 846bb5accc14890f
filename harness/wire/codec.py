"""Bytes to JSON values and back."""

import json
from typing import Any, TypeAlias

import orjson

from ..errors import LimitExceeded
from ..limits import MESSAGE_BYTES, MIB

Json: TypeAlias = dict[str, Any]


class Torn(str):
    """A string in which half a surrogate pair became U+FFFD. `raw` still has that half."""

    raw: str


def encode(message: Json) -> bytes:
    data = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
    if len(data) > MESSAGE_BYTES:
        raise LimitExceeded(f"a message to the agent is over {MESSAGE_BYTES // MIB} MiB")
    return data


def trimmed(line: bytes | memoryview) -> bytes:
    """A copy to keep: what orjson returns holds on to a buffer of 4 KiB or more."""
    return bytes(memoryview(line))


def decode_leniently(line: bytes) -> Any:
    """Decode what orjson refuses: invalid bytes and lone surrogates. None if it is not JSON."""
    try:
        return _mend(json.loads(line.decode(errors="replace"), parse_int=_integer))
    except ValueError:
        return None


def whole(text: str) -> str:
    """Join surrogate pairs, and replace the halves that have no partner."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _integer(digits: str) -> int | float:
    # As orjson does, so that whatever was decoded can be encoded again.
    return int(digits) if len(digits) < 19 else float(digits)


def _mend(value: Any) -> Any:
    if isinstance(value, str) and (mended := whole(value)) != value:
        torn = Torn(mended)
        torn.raw = value
        return torn
    if isinstance(value, list):
        return [_mend(item) for item in value]
    if isinstance(value, dict):
        return {whole(key): _mend(item) for key, item in value.items()}
    return value


class Lines:
    """Splits a byte stream into lines, in linear time and bounded memory."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        lines = data.split(b"\n")
        if len(self._unfinished) + len(lines[0]) > MESSAGE_BYTES:
            self._unfinished.clear()
            raise LimitExceeded(f"the agent sent a message of over {MESSAGE_BYTES // MIB} MiB")
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = self.flush() + lines[0]
        self._unfinished += rest
        return lines

    def flush(self) -> bytes:
        line = bytes(self._unfinished)
        self._unfinished.clear()
        return line
