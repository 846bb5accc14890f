"""A typed answer and a tool's parameters take the same types, with the same schemas."""

import collections
import dataclasses
import datetime
import decimal
import enum
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import attrs
import jsonschema
import pydantic
import pytest
from pydantic import Field
from typing_extensions import TypeAliasType

from harness._util.shapes import Mismatch, object_shape, parameters_shape

T = TypeVar("T")


@attrs.frozen
class Point:
    """A place."""

    x: Annotated[int, "Across."]
    y: Annotated[int, Field(ge=0), "Down."] = 0


class Row(TypedDict):
    size: int
    note: NotRequired[Annotated[str, Field(max_length=2)]]


class Level(enum.IntEnum):
    LOW = 1


class Model(pydantic.BaseModel):
    day: datetime.date
    count: int = Field(1, gt=0)


class Open(pydantic.BaseModel, extra="allow"):
    name: str


class Node(pydantic.BaseModel):
    children: list["Node"]


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@dataclasses.dataclass
class Cat:
    kind: Literal["cat"] = "cat"


@dataclasses.dataclass
class Dog:
    kind: Literal["dog"] = "dog"
    tricks: int = 0


@dataclasses.dataclass
class Sized:
    width: int = Field(default=3, le=5, alias="w")
    scale: dataclasses.InitVar[int] = 1


@dataclasses.dataclass
class Bounded:
    size: int = dataclasses.field(metadata={"ge": 0})


class Pair(NamedTuple):
    left: int
    right: str


Nested = TypeAliasType("Nested", "int | list[Nested]")
DAY = datetime.date(2024, 2, 29)


def tool_of(kind):
    def tool(value: kind): ...

    return parameters_shape(tool)


@pytest.mark.parametrize(
    ("kind", "good", "expected", "bad"),
    [
        (Point, {"x": 1}, Point(1), {"x": 1, "y": -1}),
        (Row, {"size": 1}, {"size": 1}, {"size": 1, "note": "long"}),
        (Annotated[int, "Few.", Field(le=3)], 3, 3, 4),
        (Model, {"day": "2024-02-29"}, Model(day=DAY), {"day": "2024-02-29", "count": 0}),
        (Open, {"name": "a", "more": 1}, Open(name="a", more=1), {}),
        (Node, {"children": [{"children": []}]}, Node(children=[Node(children=[])]), {}),
        (Annotated[list[Point], Field(min_length=1)], [{"x": 1}], [Point(1)], []),
        (Annotated[Row | None, Field(description="A row.")], {"size": 1}, {"size": 1}, {}),
        (dict[int, Point], {"1": {"x": 1}}, {1: Point(1)}, {"1": {}}),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, Dog(), {"kind": 1}),
        (
            Annotated[Cat | Model | None, Field(title="Any")],
            {"kind": "cat"},
            Cat(),
            {"age": 1, "kind": 1},
        ),
        (Nested, [[1]], [[1]], [[{}]]),
        (Box[int], {"item": 1}, Box(1), {"item": []}),
        (Sized, {}, Sized(3), {"w": 6}),
        (Bounded, {"size": 0}, Bounded(0), {"size": -1}),
        (Pair, [1, "a"], Pair(1, "a"), [1]),
        (collections.deque[int], [1], collections.deque([1]), [[]]),
        (decimal.Decimal, "1.10", decimal.Decimal("1.10"), []),
        (datetime.timedelta, "PT1S", datetime.timedelta(seconds=1), []),
        (bytes, "a", b"a", []),
        (pydantic.PositiveInt, 1, 1, 0),
    ],
)
def test_both_take_a_type_with_one_schema(kind, good, expected, bad):
    answer, tool = object_shape(list[kind]), tool_of(list[kind])
    assert answer.schema == tool.schema
    jsonschema.Draft202012Validator.check_schema(answer.schema)
    schema = jsonschema.Draft202012Validator(answer.schema)
    assert [schema.is_valid({"value": [each]}) for each in (good, bad)] == [True, False]
    assert answer.read({"value": [good]}) == [expected]
    assert tool.read({"value": [good]}, lax=True) == {"value": [expected]}
    for shape, lax in [(answer, False), (tool, True)]:
        with pytest.raises(Mismatch, match=r"^at value\[0\]"):
            shape.read({"value": [bad]}, lax)


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (int, "3", 3),
        (float, "3.5", 3.5),
        (bool, "true", True),
        (bool, 1, True),
        (Level, "1", Level.LOW),
        (Literal[1, 2], "2", 2),
        (int | None, "null", None),
        (list[int], '[1, "2"]', [1, 2]),
        (list[Point], '[{"x": "1", "y": "2", "z": 3}]', [Point(1, 2)]),
        (list[Model], [{"day": "2024-02-29", "count": "2"}], [Model(day=DAY, count=2)]),
        (list[Model], [{"day": "2024-02-29", "cont": 2}], [Model(day=DAY)]),
        (Annotated[int, Field(gt=0)], "3", 3),
        (Annotated[list[Point], Field(min_length=1)], [{"x": "1"}], [Point(1)]),
        (Annotated[Cat | Model, Field(title="Any")], {"day": "2024-02-29", "z": 1}, Model(day=DAY)),
        (Cat | Dog, {"tricks": "2", "age": 1}, Dog(tricks=2)),
    ],
)
def test_only_a_tool_is_lenient(kind, sent, expected):
    [value] = tool_of(kind).read({"value": sent, "unknown": 1}, lax=True).values()
    assert (value, type(value)) == (expected, type(expected))
    with pytest.raises(Mismatch):
        object_shape(kind).read({"value": sent})


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (str, "[1]", "[1]"),
        (str | None, "null", "null"),
        (int | str, "3", "3"),
        (float | int, 3, 3),
        (Path, "[1]", Path("[1]")),
        (Literal["null"], "null", "null"),
        (str | list[int], "[1]", [1]),
        (Any, '{"a": 1}', {"a": 1}),
    ],
)
def test_text_that_looks_like_json(kind, sent, expected):
    [value] = tool_of(kind).read({"value": sent}, lax=True).values()
    assert (value, type(value)) == (expected, type(expected))


def test_a_tools_defaults_are_stated_and_no_call_changes_them():
    def tool(
        made: Annotated[list[int], Field(default_factory=list)],
        level: Level = Level.LOW,
        seen: list[int] = [],  # noqa: B006
        size: int = Field(5, description="How many.", alias="n"),
    ): ...

    shape = parameters_shape(tool)
    defaults = {key: each.get("default") for key, each in shape.schema["properties"].items()}
    assert (defaults, shape.schema["required"]) == (
        {"made": None, "level": 1, "seen": [], "n": 5},
        [],
    )
    shape.read({}, lax=True)["seen"].append(1)
    assert shape.read({}, lax=True) == {"made": [], "seen": [], "size": 5}
    assert shape.read({"n": 6}, lax=True)["size"] == 6


def test_a_model_is_told_only_a_validators_complaint():
    @dataclasses.dataclass
    class Picky:
        name: str

        def __post_init__(self):
            raise ValueError("no such name") if self.name else OSError("private words")

    with pytest.raises(Mismatch, match="no such name"):
        tool_of(Picky | None).read({"value": {"name": "x"}}, lax=True)
    with pytest.raises(OSError, match="private words"):
        tool_of(Picky | None).read({"value": {"name": ""}}, lax=True)


@pytest.mark.parametrize(
    ("kind", "sent"), [(Model, {"day": "2024-02-29"}), (Node, {"children": [{"children": []}]})]
)
def test_a_pydantic_model_is_the_answer_itself(kind, sent):
    shape = object_shape(kind)
    jsonschema.validate(sent, shape.schema)
    assert list(shape.schema["properties"]) == list(kind.model_fields)
    assert shape.read(sent) == kind(**sent)


def test_an_answer_passes_a_validator_that_sees_it_first():
    class Checked(pydantic.BaseModel):
        day: datetime.date
        pair: tuple[int, Level]

        @pydantic.model_validator(mode="before")
        @classmethod
        def look(cls, data):
            return data

    shape = object_shape(Checked)
    assert shape.read({"day": "2024-02-29", "pair": [1, 1]}).day == DAY
    with pytest.raises(Mismatch, match="pair"):
        shape.read({"day": "2024-02-29", "pair": ["1", 1]})


def test_classes_of_one_name_keep_their_own_definitions():
    def holding(kind):
        return pydantic.create_model("Outer", item=pydantic.create_model("Item", value=kind))

    ours, first = attrs.make_class("Item", {"value": attrs.field(type=bool)}), holding(int)
    kinds = [first, ours, holding(str), first]
    sent = [
        {"item": {"value": 1}},
        {"value": True},
        {"item": {"value": "a"}},
        {"item": {"value": 2}},
    ]
    for order in (slice(None), slice(1, None)):
        schema = object_shape(tuple[*kinds[order]]).schema
        valid = jsonschema.Draft202012Validator(schema).is_valid
        assert valid({"value": sent[order]})
        assert not valid({"value": [*sent[order][:-2], sent[3], sent[2]]})
        assert len(schema["$defs"]) == 5


WITHOUT_PYDANTIC = """
import sys, attrs, harness
from harness._util.shapes import object_shape

object_shape(attrs.make_class("Plain", {"sizes": attrs.field(type=list[int | None])}))
assert "pydantic" not in sys.modules
sys.modules["pydantic"] = None
object_shape(dict[int, str])
"""


def test_pydantic_is_needed_only_for_its_own_types():
    ran = subprocess.run([sys.executable, "-c", WITHOUT_PYDANTIC], capture_output=True, text=True)
    assert "ValueError: dict[int, str] has no JSON schema without Pydantic" in ran.stderr
