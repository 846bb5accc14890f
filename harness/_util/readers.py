"""The shapes that JSON values have, each as a schema and a reader that agree.

A reader is strict unless it is told to be `lax`, as for a tool's arguments. Then it skips
unknown keys, and lets a validator's exception out unless that is a complaint about the value.
"""

import enum
import json
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol, Self

from .aliases import Json

SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
NO_DEFAULT: Any = object()


class Mismatch(Exception):
    """A value does not have the shape. `path` grows on the way out, so that success is cheap."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""

    def __str__(self) -> str:
        return f"at {self.path.removeprefix('.')}: {self.problem}" if self.path else self.problem

    @classmethod
    def of(cls, error: Exception) -> Self:
        # The validators of attrs put their message first, and then whole objects.
        first = error.args[0] if error.args else None
        return cls(f"{first if isinstance(first, str) and ' ' in first else repr(error):.500}")

    def inside(self, place: str | int) -> None:
        self.path = (f"[{place}]" if isinstance(place, int) else f".{place:.80}") + self.path


class Reader(Protocol):
    def __call__(self, value: Any, lax: bool = False) -> Any: ...


class Shape(NamedTuple):
    schema: Json
    read: Reader


class Field(NamedTuple):
    key: str
    shape: Shape
    required: bool
    default: Callable[[], object] | None = None
    """Makes its value, where that cannot be left to whatever takes the fields."""


ANYTHING = Shape({}, lambda value, lax=False: value)


def scalar(kind: type) -> Shape:
    def read(value: Any, lax: bool = False) -> Any:
        if kind is float and type(value) in (int, float):
            if math.isfinite(number := _build(float, value)):
                return number
        elif type(value) is kind:
            return value
        elif kind is int and type(value) is float and value.is_integer() and abs(value) < 2**53:
            return int(value)  # JSON Schema counts 3.0 as an integer.
        raise _expected(SCALARS[kind], value)

    return Shape({"type": SCALARS[kind]}, read)


def from_string(schema: Json, parse: Callable[[str], object]) -> Shape:
    string = scalar(str)
    return Shape(string.schema | schema, lambda value, lax=False: _build(parse, string.read(value)))


def choice(members: Sequence[Any]) -> Shape:
    values = [member.value if isinstance(member, enum.Enum) else member for member in members]
    if not all(type(value) in SCALARS for value in values):
        raise ValueError(f"the choices {values!r} are not JSON values")

    def read(value: Any, lax: bool = False) -> Any:
        for member, known in zip(members, values, strict=True):
            if type(known) is type(value) and known == value:  # In Python, True == 1.
                return member
        raise _expected(f"one of {json.dumps(values)}", value)

    return Shape({"enum": values}, read)


def union(
    members: list[Shape], kinds: Sequence[Any], keys_of: Callable[[Shape], Collection[str]]
) -> Shape:
    def read(value: Any, lax: bool = False) -> Any:
        if lax and type(value) in SCALARS and type(value) in kinds:
            return value
        attempts = [(member, False) for member in members]
        if lax:  # Unknown keys do not count now, so the member that knows the most goes first.
            given = value.keys() if type(value) is dict else set()
            likely = sorted(members, key=lambda member: -len(given & set(keys_of(member))))
            attempts += [(member, True) for member in likely]
        misses = []
        for member, leniently in attempts:
            try:
                return member.read(value, leniently)
            except Mismatch as miss:
                misses.append(miss)
        misses = misses[-len(members) :]
        furthest = max(misses, key=lambda miss: len(miss.path))
        if not furthest.path:
            furthest.problem = "; or ".join(miss.problem for miss in misses)
        raise furthest

    return Shape({"anyOf": [member.schema for member in members]}, read)


def array(item: Shape, collect: Callable[[list[Any]], object]) -> Shape:
    def read(value: Any, lax: bool = False) -> Any:
        if type(value) is not list:
            raise _expected("array", value)
        return _build(collect, [_read_at(at, item, each, lax) for at, each in enumerate(value)])

    return Shape({"type": "array", "items": item.schema}, read)


def fixed_array(items: list[Shape]) -> Shape:
    def read(value: Any, lax: bool = False) -> Any:
        if type(value) is not list or len(value) != len(items):
            raise _expected(f"array of {len(items)}", value)
        return tuple(_read_at(at, item, value[at], lax) for at, item in enumerate(items))

    schemas, size = [item.schema for item in items], len(items)
    return Shape({"type": "array", "prefixItems": schemas, "minItems": size, "items": False}, read)


def mapping(item: Shape) -> Shape:
    def read(value: Any, lax: bool = False) -> Any:
        if type(value) is not dict:
            raise _expected("object", value)
        return {key: _read_at(key, item, each, lax) for key, each in value.items()}

    return Shape({"type": "object", "additionalProperties": item.schema}, read)


def record(fields: dict[str, Field], make: Callable[..., object]) -> Shape:
    """An object. `make` gets each field as a keyword, by its name in `fields`."""
    properties = {field.key: field.shape.schema for field in fields.values()}
    if len(properties) < len(fields):
        raise ValueError(f"two of {', '.join(fields)} have the same alias")
    required = [field.key for field in fields.values() if field.required]
    # Tags first, or each member of a recursive union would read the whole tree below it.
    order = sorted(fields.items(), key=lambda item: "enum" not in item[1].shape.schema)

    def read(value: Any, lax: bool = False) -> Any:
        if type(value) is not dict:
            raise _expected("object", value)
        if missing := [key for key in required if key not in value]:
            raise Mismatch(f"missing the keys {json.dumps(missing)}")
        # A misspelt key must not quietly leave a default in its place.
        if not lax and (unknown := [key for key in value if key not in properties]):
            raise Mismatch(f"unknown keys {json.dumps(unknown):.200}")
        values = {}
        for name, (key, shape, _, default) in order:
            if key in value:
                values[name] = _read_at(key, shape, value[key], lax)
            elif default:
                values[name] = default()
        return _build(lambda keywords: make(**keywords), values, lax)

    schema = {"type": "object", "properties": properties, "required": required}
    return Shape(schema | {"additionalProperties": False}, read)


def _read_at(place: str | int, shape: Shape, value: Any, lax: bool) -> Any:
    try:
        return shape.read(value, lax)
    except Mismatch as miss:
        miss.inside(place)
        raise


def _build(make: Callable[[Any], Any], value: Any, lax: bool = False) -> Any:
    """Whatever a constructor, converter or validator raises is a reason to ask again."""
    try:
        return make(value)
    except Exception as error:
        if lax and not isinstance(error, ValueError | AssertionError):
            raise
        raise Mismatch.of(error) from None


def _expected(what: str, value: Any) -> Mismatch:
    if type(value) in (list, dict):
        return Mismatch(f"expected {what}, got an {'array' if type(value) is list else 'object'}")
    return Mismatch(f"expected {what}, got {json.dumps(value, default=repr):.80}")
