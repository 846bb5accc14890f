"""Turns a Python type into a JSON Schema and a strict reader, in one walk so that they agree."""

import dataclasses
import datetime
import enum
import inspect
import json
import math
import types
import typing
from collections import abc
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, Union
from uuid import UUID

import attrs

from .._util.aliases import Json

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_ARRAYS = {list: list, abc.Sequence: list, tuple: tuple, set: set, frozenset: frozenset}
_FROM_STRING: dict[type, tuple[Json, Callable[[str], object]]] = {
    datetime.datetime: ({"format": "date-time"}, datetime.datetime.fromisoformat),
    datetime.date: ({"format": "date"}, datetime.date.fromisoformat),
    UUID: ({"format": "uuid"}, UUID),
    Path: ({}, Path),
}


class Mismatch(Exception):
    """A value does not have the shape. `path` grows on the way out, so that success is cheap."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""

    def __str__(self) -> str:
        return f"at {self.path.removeprefix('.')}: {self.problem}" if self.path else self.problem


class Shape(NamedTuple):
    schema: Json
    read: Callable[[Any], Any]


def object_shape(kind: Any) -> Shape:
    """The shape of a JSON object. A type that is not a class with fields goes under "value"."""
    walk = _Walk()
    if _has_fields(kind):
        schema, read = walk.record(kind)
    else:
        schema, read = _record({"value": walk.shape(kind)}, ["value"], lambda value: value)
    return Shape(schema | ({"$defs": walk.definitions} if walk.definitions else {}), read)


class _Walk:
    def __init__(self) -> None:
        self.definitions: dict[str, Json] = {}
        self._references: dict[type, Shape] = {}

    def shape(self, kind: Any) -> Shape:
        kind = type(None) if kind is None else kind
        origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
        if origin in (Annotated, Required, NotRequired):
            schema, read = self.shape(arguments[0])
            notes = " ".join(note for note in arguments[1:] if isinstance(note, str))
            return Shape(schema | ({"description": notes} if notes else {}), read)
        if isinstance(kind, typing.NewType):
            return self.shape(kind.__supertype__)
        if type(kind).__name__ == "TypeAliasType":  # The `type` statement of Python 3.12.
            return self._reference(kind, lambda: self.shape(kind.__value__))
        if kind is Any:
            return Shape({}, lambda value: value)
        if origin in (Union, types.UnionType):
            return _union([self.shape(member) for member in arguments])
        if origin is Literal:
            return _choice(arguments)
        if isinstance(kind, enum.EnumType):
            return _choice(list(kind))
        if origin in _SCALARS:
            return _scalar(kind)
        if origin in _FROM_STRING:
            schema, parse = _FROM_STRING[kind]
            string = _scalar(str)
            return Shape(string.schema | schema, lambda value: _build(parse, string.read(value)))
        if origin is tuple and arguments and arguments[-1] is not ...:
            return _tuple([self.shape(item) for item in arguments])
        if origin in _ARRAYS:
            return _array(self.shape(arguments[0] if arguments else Any), _ARRAYS[origin])
        if origin in (dict, abc.Mapping) and arguments[:1] in ((), (str,)):
            return _mapping(self.shape(arguments[1] if arguments else Any))
        if _has_fields(kind):
            return self._reference(kind, lambda: self.record(kind))
        raise ValueError(
            f"output cannot hold {kind!r}: use attrs classes, dataclasses, TypedDicts, enums, "
            "literals, unions, lists, dicts with str keys, str, int, float, bool and None"
        )

    def record(self, kind: type) -> Shape:
        try:
            hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
        except NameError as error:
            raise ValueError(
                f"the annotations of {kind.__name__} cannot be resolved ({error}): "
                "define the types that it names at the top level of its module"
            ) from None
        fields, required = {}, []
        for name, hint, needed in _fields(kind, hints):
            if hint is None:
                raise ValueError(f"{kind.__name__}.{name} needs a type annotation")
            fields[name] = self.shape(hint)
            required += [name] * needed
        schema, read = _record(fields, required, kind)
        # A dataclass with no docstring is given its signature as one.
        if (doc := kind.__doc__) and not doc.startswith(f"{kind.__name__}("):
            schema = {"description": inspect.cleandoc(doc)} | schema
        return Shape(schema, read)

    def _reference(self, kind: Any, define: Callable[[], Shape]) -> Shape:
        """Known before it is defined, since a type may contain itself."""
        if kind not in self._references:
            name = kind.__name__
            name += str(len(self.definitions)) if name in self.definitions else ""
            self.definitions[name] = {}
            self._references[kind] = Shape({"$ref": f"#/$defs/{name}"}, lambda value: read(value))
            self.definitions[name], read = define()
        return self._references[kind]


def _has_fields(kind: Any) -> bool:
    # Not `is_typeddict`, which does not know the TypedDict of typing_extensions.
    return isinstance(kind, type) and (
        attrs.has(kind) or dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__")
    )


def _fields(kind: Any, hints: dict[str, Any]) -> abc.Iterator[tuple[str, Any, bool]]:
    """Each keyword that the class is built from, its type, and whether it is required."""
    if attrs.has(kind):
        for field in attrs.fields(kind):
            if field.init:
                yield field.alias, hints.get(field.name, field.type), field.default is attrs.NOTHING
    elif dataclasses.is_dataclass(kind):
        for name, parameter in inspect.signature(kind).parameters.items():  # type: ignore[arg-type]
            yield name, hints.get(name), parameter.default is parameter.empty
    else:
        for name, hint in hints.items():
            # `__required_keys__` does not see these marks in annotations that are strings.
            mark = typing.get_origin(getattr(hint, "__origin__", None)) or typing.get_origin(hint)
            by_default = name in kind.__required_keys__
            yield name, hint, mark is Required or (by_default and mark is not NotRequired)


def _scalar(kind: type) -> Shape:
    def read(value: Any) -> Any:
        if kind is float and type(value) in (int, float):
            if math.isfinite(number := _build(float, value)):
                return number
        elif type(value) is kind:
            return value
        elif kind is int and type(value) is float and value.is_integer() and abs(value) < 2**53:
            return int(value)  # JSON Schema counts 3.0 as an integer.
        raise _expected(_SCALARS[kind], value)

    return Shape({"type": _SCALARS[kind]}, read)


def _choice(members: abc.Sequence[Any]) -> Shape:
    values = [member.value if isinstance(member, enum.Enum) else member for member in members]
    if not all(type(value) in _SCALARS for value in values):
        raise ValueError(f"output cannot hold the choices {values!r}: they are not JSON values")

    def read(value: Any) -> Any:
        for member, known in zip(members, values, strict=True):
            if type(known) is type(value) and known == value:  # In Python, True == 1.
                return member
        raise _expected(f"one of {json.dumps(values)}", value)

    return Shape({"enum": values}, read)


def _union(members: list[Shape]) -> Shape:
    def read(value: Any) -> Any:
        misses = []
        for member in members:
            try:
                return member.read(value)
            except Mismatch as miss:
                misses.append(miss)
        furthest = max(misses, key=lambda miss: len(miss.path))
        if not furthest.path:
            furthest.problem = "; or ".join(miss.problem for miss in misses)
        raise furthest

    return Shape({"anyOf": [member.schema for member in members]}, read)


def _array(item: Shape, collect: Callable[[list[Any]], object]) -> Shape:
    def read(value: Any) -> Any:
        if type(value) is not list:
            raise _expected("array", value)
        return _build(collect, [_read_at(index, item, each) for index, each in enumerate(value)])

    return Shape({"type": "array", "items": item.schema}, read)


def _tuple(items: list[Shape]) -> Shape:
    def read(value: Any) -> Any:
        if type(value) is not list or len(value) != len(items):
            raise _expected(f"array of {len(items)}", value)
        return tuple(_read_at(index, item, value[index]) for index, item in enumerate(items))

    schemas, size = [item.schema for item in items], len(items)
    return Shape({"type": "array", "prefixItems": schemas, "minItems": size, "items": False}, read)


def _mapping(item: Shape) -> Shape:
    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise _expected("object", value)
        return {key: _read_at(key, item, each) for key, each in value.items()}

    return Shape({"type": "object", "additionalProperties": item.schema}, read)


def _record(fields: dict[str, Shape], required: list[str], make: Callable[..., object]) -> Shape:
    # Tags first, or each member of a recursive union would read the whole tree below it.
    order = sorted(fields, key=lambda name: "enum" not in fields[name].schema)

    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise _expected("object", value)
        if missing := [name for name in required if name not in value]:
            raise Mismatch(f"missing the keys {json.dumps(missing)}")
        # A misspelt key must not quietly leave a default in its place.
        if unknown := [name for name in value if name not in fields]:
            raise Mismatch(f"unknown keys {json.dumps(unknown):.200}")
        values = {key: _read_at(key, fields[key], value[key]) for key in order if key in value}
        return _build(lambda keywords: make(**keywords), values)

    properties = {name: field.schema for name, field in fields.items()}
    schema = {"type": "object", "properties": properties, "required": required}
    return Shape(schema | {"additionalProperties": False}, read)


def _read_at(place: str | int, shape: Shape, value: Any) -> Any:
    try:
        return shape.read(value)
    except Mismatch as miss:
        miss.path = (f"[{place}]" if isinstance(place, int) else f".{place:.80}") + miss.path
        raise


def _build(make: Callable[[Any], Any], value: Any) -> Any:
    """Whatever a constructor, converter or validator raises is a reason to ask again."""
    try:
        return make(value)
    except Exception as error:
        # The validators of attrs put their message first, and then whole objects.
        first = error.args[0] if error.args else None
        said = first if isinstance(first, str) and " " in first else repr(error)
        raise Mismatch(f"{said:.500}") from None


def _expected(what: str, value: Any) -> Mismatch:
    if type(value) in (list, dict):
        return Mismatch(f"expected {what}, got an {'array' if type(value) is list else 'object'}")
    return Mismatch(f"expected {what}, got {json.dumps(value):.80}")
