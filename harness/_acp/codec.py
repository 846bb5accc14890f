"""Bytes to JSON values and back."""

import json
import re
from contextlib import suppress
from typing import Any

import orjson

from .._util.aliases import Json
from .._util.json_values import has_more_values
from .._values.errors import LimitExceeded
from .._values.limits import MESSAGE_BYTES, MESSAGE_VALUES, MIB

SHORT_BYTES = MESSAGE_VALUES
"""A line of up to this length cannot hold too many values."""

_SURROGATE = re.compile("[\ud800-\udfff]")


class Torn(str):
    """A string in which half a surrogate pair became U+FFFD. `raw` still has that half."""

    __slots__ = ("raw",)
    raw: str


def encode(message: Json) -> bytes:
    data = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
    if len(data) > MESSAGE_BYTES:
        raise LimitExceeded(f"a message to the agent is over {MESSAGE_BYTES // MIB} MiB")
    return data


def decode_long(line: bytes) -> Any:
    """Decode a line that may hold too many values. None if it is not JSON."""
    if has_more_values(line, MESSAGE_VALUES):
        raise LimitExceeded(f"the agent sent a message of over {MESSAGE_VALUES:,} JSON values")
    with suppress(ValueError):  # The error holds a copy of the line, so it is dropped first.
        return orjson.loads(line)
    return decode_leniently(line)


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
    if isinstance(value, str) and _SURROGATE.search(value):
        torn = Torn(whole(value))
        torn.raw = value
        return torn
    if isinstance(value, list):
        return [_mend(item) for item in value]
    if isinstance(value, dict):
        return {whole(key): _mend(item) for key, item in value.items()}
    return value
