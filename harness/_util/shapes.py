"""Turns a Python type into a JSON Schema and a reader, in one walk so that they agree.

A typed answer's schema is part of its prompt, and a recording finds a prompt by its content. So
changing the schema of a type breaks the recordings that users have made with it.
"""

import copy
import dataclasses
import datetime
import enum
import inspect
import json
import types
import typing
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, Required, Union
from uuid import UUID

import attrs

from . import readers
from .aliases import Json
from .readers import NO_DEFAULT, SCALARS, Field, Mismatch, Shape

__all__ = ["Mismatch", "Shape", "object_shape", "parameters_shape"]

_ARRAYS = {list: list, abc.Sequence: list, tuple: tuple, set: set, frozenset: frozenset}
_FROM_STRING: dict[type, tuple[Json, Callable[[str], object]]] = {
    datetime.datetime: ({"format": "date-time"}, datetime.datetime.fromisoformat),
    datetime.date: ({"format": "date"}, datetime.date.fromisoformat),
    UUID: ({"format": "uuid"}, UUID),
    Path: ({}, Path),
}
_PYDANTIC_HOOKS = ("__get_pydantic_core_schema__", "__get_pydantic_json_schema__")
# Pydantic finds these in the `metadata` of a dataclass's field.
_CONSTRAINTS = {"gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern"}


def object_shape(kind: Any) -> Shape:
    """The shape of a JSON object. A type that is not a class with fields goes under "value"."""
    walk = _Walk()
    if walk.owns(kind):
        return walk.whole(walk.record(kind))
    field = walk.field("value", kind, NO_DEFAULT)._replace(key="value", required=True)
    if isinstance(kind, type) and "properties" in (schema := walk.defined(field.shape)):
        reference = field.shape.schema["$ref"]
        if json.dumps(reference) not in json.dumps(walk.definitions):
            del walk.definitions[reference.rpartition("/")[2]]
        return walk.whole(Shape(schema, field.shape.read))
    return walk.whole(readers.record({"value": field}, lambda value: value))


def parameters_shape(function: Callable[..., Any]) -> Shape:
    """The shape of a function's arguments. It reads them as a dict of keywords."""
    walk, fields = _Walk(), {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        default = NO_DEFAULT if parameter.default is parameter.empty else parameter.default
        field = walk.field(name, parameter.annotation, default)
        if not field.required and not field.default:
            field = _with_default(field, default)
        if not _takes_text(parameter.annotation):
            field = field._replace(shape=_maybe_in_a_string(field.shape))
        fields[name] = field
    return walk.whole(readers.record(fields, dict))


class _Walk:
    def __init__(self) -> None:
        self.definitions: dict[str, Json] = {}
        self._references: dict[type, Shape] = {}

    def whole(self, shape: Shape) -> Shape:
        definitions = {"$defs": self.definitions} if self.definitions else {}
        return Shape(shape.schema | definitions, shape.read)

    def defined(self, shape: Shape) -> Json:
        """Its schema, or the one that it refers to."""
        name = shape.schema.get("$ref", "").rpartition("/")[2]
        return self.definitions.get(name, shape.schema)

    def owns(self, kind: Any) -> bool:
        """Whether it is a class with fields, and asks nothing of Pydantic."""
        if not isinstance(kind, type) or _is_for_pydantic(kind):
            return False
        # Not `is_typeddict`, which does not know the TypedDict of typing_extensions.
        is_typed_dict = hasattr(kind, "__required_keys__")
        return attrs.has(kind) or dataclasses.is_dataclass(kind) or is_typed_dict

    def shape(self, kind: Any) -> Shape:
        kind = type(None) if kind is None else kind
        origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
        if _is_for_pydantic(kind):
            return self._delegated("", kind, NO_DEFAULT).shape
        if origin is Annotated:
            schema, read = self.shape(arguments[0])
            notes = " ".join(note for note in arguments[1:] if isinstance(note, str))
            return Shape(schema | ({"description": notes} if notes else {}), read)
        if isinstance(kind, typing.NewType):
            return self.shape(kind.__supertype__)
        if type(kind).__name__ == "TypeAliasType":  # The `type` statement of Python 3.12.
            return self._reference(kind, lambda: self.shape(kind.__value__))
        if kind is Any:
            return readers.ANYTHING
        if origin in (Union, types.UnionType):
            members = [self.shape(member) for member in arguments]
            return readers.union(
                members, arguments, lambda m: self.defined(m).get("properties", ())
            )
        if origin is Literal:
            return _coercing(kind, readers.choice(arguments))
        if isinstance(kind, enum.EnumType):
            return _coercing(kind, readers.choice(list(kind)))
        if origin in SCALARS:
            return _coercing(kind, readers.scalar(kind))
        if origin in _FROM_STRING:
            return _coercing(kind, readers.from_string(*_FROM_STRING[kind]))
        if origin is tuple and arguments and arguments[-1] is not ...:
            return readers.fixed_array([self.shape(item) for item in arguments])
        if origin in _ARRAYS:
            return readers.array(self.shape(arguments[0] if arguments else Any), _ARRAYS[origin])
        if origin in (dict, abc.Mapping) and arguments[:1] in ((), (str,)):
            return readers.mapping(self.shape(arguments[1] if arguments else Any))
        if self.owns(kind):
            return self._reference(kind, lambda: self.record(kind))
        return self._delegated("", kind, NO_DEFAULT).shape

    def field(self, name: str, kind: Any, default: Any) -> Field:
        kind = _unqualified(kind)
        # Pydantic's `Field` can also rename a field, and give it a default.
        if _is_pydantics(default) and type(default).__name__ == "FieldInfo":
            return self._delegated(name, kind, default)
        if _is_for_pydantic(kind):
            field = self._delegated(name, kind, NO_DEFAULT)
            return field if default is NO_DEFAULT else field._replace(required=False, default=None)
        return Field(name, self.shape(kind), default is NO_DEFAULT)

    def record(self, kind: type) -> Shape:
        try:
            hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
        except NameError as error:
            raise ValueError(
                f"the annotations of {kind.__name__} cannot be resolved ({error}): "
                "define the types that it names at the top level of its module"
            ) from None
        fields = {}
        for name, hint, default in _fields(kind, hints):
            if hint is None:
                raise ValueError(f"{kind.__name__}.{name} needs a type annotation")
            fields[name] = self.field(name, hint, default)
        schema, read = readers.record(fields, kind)
        # A dataclass with no docstring is given its signature as one.
        if (doc := kind.__doc__) and not doc.startswith(f"{kind.__name__}("):
            schema = {"description": inspect.cleandoc(doc)} | schema
        return Shape(schema, read)

    def _delegated(self, name: str, kind: Any, default: Any) -> Field:
        try:
            from .pydantic_shapes import field_of
        except ImportError:
            raise ValueError(
                f"{kind!r} has no JSON schema without Pydantic 2: install that, or use attrs "
                "classes, dataclasses, TypedDicts, enums, literals, unions, lists, dicts with str "
                "keys, str, int, float, bool and None"
            ) from None
        return field_of(name, kind, default, self)

    def _reference(self, kind: Any, define: Callable[[], Shape]) -> Shape:
        """Known before it is defined, since a type may contain itself."""
        if kind not in self._references:
            name = kind.__name__
            while name in self.definitions:
                name += str(len(self.definitions))
            self.definitions[name] = {}
            read: readers.Reader
            self._references[kind] = Shape(
                {"$ref": f"#/$defs/{name}"}, lambda value, lax=False: read(value, lax)
            )
            self.definitions[name], read = define()
        return self._references[kind]


def _coercing(kind: Any, shape: Shape) -> Shape:
    """When it is lax, a single value that does not fit is left to Pydantic, which tools have."""

    def read(value: Any, lax: bool = False) -> Any:
        try:
            return shape.read(value)
        except Mismatch:
            if not lax:
                raise
        from .pydantic_shapes import coerce

        return coerce(kind, value)

    return Shape(shape.schema, read)


def _is_for_pydantic(kind: Any) -> bool:
    if typing.get_origin(kind) is Annotated:
        return any(map(_is_pydantics, typing.get_args(kind)[1:]))
    if type(kind).__name__ == "TypeAliasType":
        return _has_quoted_name(kind.__value__)
    if not isinstance(kind, type):
        return False
    if isinstance(extra := getattr(kind, "__extra_items__", None), type) or typing.get_origin(
        extra
    ):
        return True
    if dataclasses.is_dataclass(kind) and any(
        _CONSTRAINTS & field.metadata.keys() for field in dataclasses.fields(kind)
    ):
        return True
    marks = (*_PYDANTIC_HOOKS, "__pydantic_config__", "__pydantic_fields__")
    return any(hasattr(kind, mark) for mark in marks)


def _has_quoted_name(kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    inside = () if origin is Literal else arguments[:1] if origin is Annotated else arguments
    return isinstance(kind, str | typing.ForwardRef) or any(map(_has_quoted_name, inside))


def _is_pydantics(note: object) -> bool:
    """Whether it is a `Field`, a constraint or a validator."""
    packages = {base.__module__.partition(".")[0] for base in type(note).__mro__}
    hooked = any(hasattr(note, hook) for hook in _PYDANTIC_HOOKS)
    return hooked or bool(packages & {"pydantic", "annotated_types"})


def _fields(kind: Any, hints: dict[str, Any]) -> abc.Iterator[tuple[str, Any, Any]]:
    """Each keyword that the class is built from, its type, and its default if it has one."""
    if attrs.has(kind):
        for field in attrs.fields(kind):
            if field.init:
                default = NO_DEFAULT if field.default is attrs.NOTHING else field.default
                yield field.alias, hints.get(field.name, field.type), default
    elif dataclasses.is_dataclass(kind):
        for name, each in inspect.signature(kind).parameters.items():  # type: ignore[arg-type]
            yield name, hints.get(name), NO_DEFAULT if each.default is each.empty else each.default
    else:
        for name, hint in hints.items():
            # `__required_keys__` does not see these marks in annotations that are strings.
            mark = typing.get_origin(getattr(hint, "__origin__", None)) or typing.get_origin(hint)
            by_default = name in kind.__required_keys__
            required = mark is Required or (by_default and mark is not NotRequired)
            yield name, hint, NO_DEFAULT if required else None


def _unqualified(kind: Any) -> Any:
    """A field's type, less what is said of the field and not of its value."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, dataclasses.InitVar):
        return _unqualified(kind.type)
    if getattr(origin, "_name", None) in ("Required", "NotRequired", "ReadOnly", "Final"):
        return _unqualified(arguments[0])
    if origin is Annotated and (inner := _unqualified(arguments[0])) is not arguments[0]:
        return Annotated[inner, *arguments[1:]]
    return kind


def _with_default(field: Field, default: Any) -> Field:
    """State a parameter's default. Each call gets its own copy of one that can be changed."""
    schema, read = field.shape
    with suppress(TypeError, ValueError):
        plain = default.value if isinstance(default, enum.Enum) else default
        schema = schema | {"default": json.loads(json.dumps(plain, allow_nan=False))}
    fresh = None if isinstance(default, abc.Hashable) else lambda: copy.deepcopy(default)
    return field._replace(shape=Shape(schema, read), default=fresh)


def _takes_text(kind: Any) -> bool:
    """Whether a string is meant as it stands, however much it looks like JSON."""
    members = _members(kind)
    return str in members and all(member in SCALARS for member in members)


def _members(kind: Any, aliases: tuple[Any, ...] = ()) -> list[Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (Union, types.UnionType, Annotated):
        inner = arguments[:1] if origin is Annotated else arguments
        return [each for member in inner for each in _members(member, aliases)]
    if isinstance(kind, typing.NewType):
        return _members(kind.__supertype__, aliases)
    if type(kind).__name__ == "TypeAliasType" and kind not in aliases:
        return _members(kind.__value__, (*aliases, kind))
    return [origin or kind]


def _maybe_in_a_string(shape: Shape) -> Shape:
    """Models often write an argument's JSON inside a string."""

    def read(value: Any, lax: bool = False) -> Any:
        readings = [value]
        if lax and type(value) is str:
            with suppress(ValueError, RecursionError):
                if isinstance(decoded := json.loads(value), list | dict | None):
                    readings = [decoded, value]
                elif type(decoded) is not str:  # "3" may be text, where text would do.
                    readings = [value, decoded]
        misses = []
        for reading in readings:
            try:
                return shape.read(reading, lax)
            except Mismatch as miss:
                misses.append(miss)
        raise misses[0]

    return Shape(shape.schema, read)
