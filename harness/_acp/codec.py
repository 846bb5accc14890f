"""Bytes to JSON values and back."""

import json
from typing import Any

import orjson

from .._util.aliases import Json
from .._values.errors import LimitExceeded
from .._values.limits import MESSAGE_BYTES, MIB


class Torn(str):
    """A string in which half a surrogate pair became U+FFFD. `raw` still has that half."""

    raw: str


def encode(message: Json) -> bytes:
    data = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
    if len(data) > MESSAGE_BYTES:
        raise LimitExceeded(f"a message to the agent is over {MESSAGE_BYTES // MIB} MiB")
    return data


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
