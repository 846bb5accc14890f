"""Finds the one value that an answer gives, among prose and code, in time linear in its length."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .._util.shapes import Mismatch, Shape

# Keys without proper quotes count, so that a part of a broken object never passes for the whole.
_OPENING = re.compile(r"""\{\s*+(?:"[^"\n{]*+"|'?\w++'?)\s*+:""")
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|:\s*+\{|[][{}]|```')
_ONLY_EMPTY = re.compile(r"\s*+(?:```\w*+)?\s*+\{\s*+\}[\s`]*+")


def find(text: str, shape: Shape) -> Any:
    """The value, or a `Mismatch`.

    The last object that names one of the shape's keys is the answer. An earlier one may be a draft
    or a quotation, so if it is valid too and differs, neither is believed.
    """
    keys = "|".join(map(re.escape, shape.schema["properties"]))
    names_a_key = re.compile(rf"""[{{,]\s*+["']?(?:{keys})["']?\s*+:""").search
    objects = ["{}"] if _ONLY_EMPTY.fullmatch(text) else list(_objects(text))
    if not objects:
        raise Mismatch("the answer holds no JSON object")
    *earlier, last = list(filter(names_a_key, objects)) or objects[-1:]
    value = _read(last, shape)
    for other in set(earlier) - {last}:
        try:
            _read(other, shape)
        except Mismatch:
            continue
        if json.loads(other) != json.loads(last):
            raise Mismatch("the answer holds several different values, and only one may be given")
    return value


def _objects(text: str) -> Iterator[str]:
    """The outermost spans that open like an object, valid or not."""
    end = 0
    while opening := _OPENING.search(text, end):
        end = _end_of(text, opening.start())
        yield text[opening.start() : end]


def _end_of(text: str, start: int) -> int:
    """Where an object closes, or where it is clear that it was left open."""
    inside = ["{"]
    for token in _TOKEN.finditer(text, start + 1):
        mark = token[0]
        if mark == "```" or (mark == "{" and inside[-1] == "{"):
            return token.start()
        if mark in ("}", "]"):
            inside.pop()
            if not inside:
                return token.end()
        elif mark[0] != '"':
            inside.append(mark[-1])
    return len(text)


def _read(source: str, shape: Shape) -> Any:
    try:
        return shape.read(_DECODER.decode(source))
    except ValueError as error:
        raise Mismatch(f"not valid JSON: {error}") from None
    except RecursionError:
        raise Mismatch("nested too deeply") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result


def _constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


# Not orjson, which keeps the last of two equal keys and rounds a long integer.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)
