"""The part of a shape that is left to Pydantic. Only imported when a type needs it."""

import functools
import itertools
import json
import operator
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Protocol, Union

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticCustomError, core_schema

from . import readers
from .aliases import Json
from .readers import NO_DEFAULT, SCALARS, Field, Mismatch, Shape

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True)
_LAX = {"lax": True}
_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.lru_cache(pydantic.TypeAdapter)


class Walk(Protocol):
    """What reads the classes that are not Pydantic's, and collects all `definitions`."""

    definitions: dict[str, Json]

    def owns(self, kind: Any) -> bool: ...

    def shape(self, kind: Any) -> Shape: ...


def field_of(name: str, kind: Any, default: Any, walk: Walk) -> Field:
    """A field as a Pydantic model would have it."""
    lent = kind if _looks_inside(default) else _lend(kind, walk)
    try:
        declared: Any = {"value": lent if default is NO_DEFAULT else (lent, default)}
        model = pydantic.create_model("Holder", __config__=_CONFIG, **declared)
        schema, named = _schema(model, walk.definitions)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{kind!r} has no JSON schema ({reason})") from error
    if len(schema["properties"]) != 1:
        raise ValueError(f"{kind!r} has no JSON schema")
    [(key, described)] = schema["properties"].items()
    # Not Pydantic's strict mode, in which no date or tuple gets past a "before" validator.
    json_types = _JsonTypes(named).shape(described)

    def read(value: Any, lax: bool = False) -> Any:
        if not lax:
            json_types.read(value)
        return validated({key: value}, lax)

    def validated(holder: Json, lax: bool) -> Any:
        try:
            if lax:
                return model.model_validate(holder, context=_LAX).value
            return model.model_validate_json(json.dumps(holder)).value
        except pydantic.ValidationError as error:
            raise _mismatch(error, 1) from None
        except Exception as error:
            if lax:
                raise
            raise Mismatch.of(error) from None

    info = model.model_fields["value"]
    return Field(
        name if info.validation_alias is None else key,
        Shape(described, read),
        info.is_required(),
        None if info.is_required() else lambda: validated({}, True),
    )


def coerce(kind: Any, value: Any) -> Any:
    """Read a single value as leniently as Pydantic does."""
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        raise _mismatch(error, 0) from None


def _mismatch(error: pydantic.ValidationError, depth: int) -> Mismatch:
    first = error.errors()[0]
    mismatch = Mismatch(f"{first['msg']:.500}")
    for place in reversed(first["loc"][depth:]):
        mismatch.inside(place)
    return mismatch


def _schema(model: type[pydantic.BaseModel], definitions: dict[str, Json]) -> tuple[Json, Json]:
    """Its schema, and the definitions that it has added or shares."""
    # Names are told apart by a suffix, unless they mean what they already do.
    for suffix in itertools.chain([""], map(str, itertools.count(2))):
        template = f"#/$defs/{{model}}{suffix}"
        schema = model.model_json_schema(ref_template=template, schema_generator=_Untitled)
        schema = _renamed(schema, "$ours", "$ref")
        new = {name + suffix: each for name, each in schema.get("$defs", {}).items()}
        for each in new.values():
            if "properties" in each:
                each.setdefault("additionalProperties", False)
        if all(definitions.get(name, each) == each for name, each in new.items()):
            break
    definitions |= new
    return schema, new


def _renamed(schema: Json, old: str, new: str) -> Json:
    renamed: Json = json.loads(json.dumps(schema).replace(f'"{old}": "#', f'"{new}": "#'))
    return renamed


def _lend(kind: Any, walk: Walk) -> Any:
    """The same type, in which Pydantic hands our classes back to us."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if walk.owns(kind):
        return Annotated[Any, _Ours(walk.shape(kind), [kind])]
    if origin is Annotated:
        if any(_looks_inside(each) for each in arguments[1:]):
            return kind
        notes = " ".join(note for note in arguments[1:] if isinstance(note, str))
        described = [pydantic.Field(description=notes)] if notes else []
        return Annotated[_lend(arguments[0], walk), *described, *arguments[1:]]
    lent = tuple(_lend(each, walk) for each in arguments if origin is not typing.Literal)
    if all(map(operator.is_, lent, arguments)):
        return kind
    members = [each for each in arguments if each is not type(None)]
    if origin in (Union, types.UnionType) and len(members) > 1:
        # Pydantic could not judge how well one of ours fits, so it cannot choose among them.
        ours: Any = Annotated[Any, _Ours(walk.shape(Union[*members]), members)]
        return ours if len(members) == len(arguments) else ours | None
    return (Union if origin is types.UnionType else origin)[lent]


def _looks_inside(metadata: Any) -> bool:
    """To tell a union's members by a tag, Pydantic must see their fields."""
    return bool(getattr(metadata, "discriminator", None))


class _JsonTypes:
    """Reads a value only to refuse a JSON type or a key that Pydantic's schema does not allow."""

    def __init__(self, definitions: Json) -> None:
        self._defined = {f"#/$defs/{name}": self.shape(each) for name, each in definitions.items()}

    def shape(self, schema: Any) -> Shape:
        match schema:
            case {"$ref": reference}:  # One of our own classes checks itself.
                return _later(lambda _: self._defined.get(reference, readers.ANYTHING))
            case {"const": str(tag)}:
                return readers.choice([tag])
            case {"anyOf": members} | {"oneOf": members}:
                return readers.union(list(map(self.shape, members)), (), lambda _: ())
            case {"properties": properties}:
                fields = {k: Field(k, self.shape(each), False) for k, each in properties.items()}
                known = readers.record(fields, dict)
                # A lax record skips the keys that it does not know, and coerces nothing itself.
                is_open = schema.get("additionalProperties", True) is not False
                return Shape({}, lambda value, lax=False: known.read(value, is_open))
            case {"type": "object"}:
                by_pattern = schema.get("patternProperties", {}).values()
                values = next(iter(by_pattern), schema.get("additionalProperties"))
                return readers.mapping(self.shape(values))
            case {"prefixItems": prefix}:
                items = list(map(self.shape, prefix))
                return _later(
                    lambda value: readers.fixed_array(
                        items[: len(value)] if type(value) is list else items
                    )
                )
            case {"type": "array"}:
                return readers.array(self.shape(schema.get("items")), list)
            case {"type": str(name)}:
                return readers.scalar({json: kind for kind, json in SCALARS.items()}[name])
        return readers.ANYTHING


def _later(shape_for: Callable[[Any], Shape]) -> Shape:
    return Shape({}, lambda value, lax=False: shape_for(value).read(value))


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # It would only repeat the key.


class _Ours:
    def __init__(self, shape: Shape, kinds: list[Any]) -> None:
        self._shape = shape
        self._classes = [kind for kind in kinds if kind not in (*SCALARS, list, dict)]

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(self._read)

    def __get_pydantic_json_schema__(self, *_: object) -> Json:
        # Pydantic would look for what a $ref names among its own definitions.
        return _renamed(self._shape.schema, "$ref", "$ours")

    def _read(self, value: Any, info: core_schema.ValidationInfo) -> Any:
        if type(value) in self._classes:  # A validator before this one has built it.
            return value
        try:
            return self._shape.read(value, info.context is _LAX)
        except Mismatch as mismatch:
            raise PydanticCustomError("shape", "{why}", {"why": str(mismatch)}) from None
