"""The parts of an agent's messages that we use.

Agents stray from the schema, so reading is lenient: a field that is missing, null or of the
wrong type takes its default, and a bad item is left out of its list. The classes have no
more methods than they need, since making them is a good part of our import time.
"""

import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from .._util.aliases import Json
from .._values.events import Cost, Diff, Location, PlanEntry, TokenUsage
from .._values.info import HarnessInfo

if typing.TYPE_CHECKING:
    import cattrs

PROTOCOL_VERSION = 1

T = TypeVar("T")


@attrs.define(eq=False, repr=False, slots=False)
class Capabilities:
    load_session: bool = False
    session_capabilities: Json = attrs.Factory(dict)
    prompt_capabilities: Json = attrs.Factory(dict)
    mcp_capabilities: Json = attrs.Factory(dict)

    def offers(self, method: str) -> bool:
        if method == "session/load":
            return self.load_session
        return self.session_capabilities.get(method.removeprefix("session/")) not in (None, False)


@attrs.define(eq=False, repr=False, slots=False)
class Initialized:
    protocol_version: int | None = None
    agent_capabilities: Capabilities = attrs.Factory(Capabilities)
    agent_info: HarnessInfo | None = None


@attrs.define(eq=False, repr=False, slots=False)
class Choice:
    """A value of an option, or a group of them."""

    value: str | None = None
    name: str = ""
    options: "tuple[Choice, ...]" = ()


@attrs.define(eq=False, repr=False, slots=False)
class Option:
    id: str
    name: str = ""
    category: str | None = None
    current_value: Any = None
    options: tuple[Choice, ...] = ()

    @property
    def choices(self) -> dict[str, str]:
        """The name of each value, whatever group it is in."""
        flat = (choice for group in self.options for choice in group.options or [group])
        return {choice.value: choice.name for choice in flat if choice.value is not None}


@attrs.define(eq=False, repr=False, slots=False)
class Mode:
    id: str
    name: str = ""


@attrs.define(eq=False, repr=False, slots=False)
class Modes:
    current_mode_id: str | None = None
    available_modes: tuple[Mode, ...] = ()


@attrs.define(eq=False, repr=False, slots=False)
class Model:
    model_id: str
    name: str = ""


@attrs.define(eq=False, repr=False, slots=False)
class Models:
    current_model_id: str | None = None
    available_models: tuple[Model, ...] = ()


@attrs.define(eq=False, repr=False, slots=False)
class SessionState:
    """The answer to opening a session or changing an option, or an update of the options."""

    session_id: str | None = None
    config_options: tuple[Option, ...] | None = None
    modes: Modes | None = None
    models: Models | None = None


@attrs.define(eq=False, repr=False, slots=False)
class Listed:
    session_id: str
    title: str | None = None
    updated_at: str | None = None


@attrs.define(eq=False, repr=False, slots=False)
class Page:
    sessions: tuple[Listed, ...] = ()
    next_cursor: str | None = None


@attrs.define(eq=False, repr=False, slots=False)
class Answer:
    stop_reason: str = "end_turn"
    usage: TokenUsage | None = None


@attrs.define(eq=False, repr=False, slots=False)
class Error:
    code: int = -32603
    message: str = "the agent gave no reason"
    data: Any = None


@attrs.define(eq=False, repr=False, slots=False)
class Block:
    """A content block, or the resource inside one."""

    type: str = "text"
    text: str | None = None
    data: str | None = None
    blob: str | None = None
    mime_type: str | None = None
    uri: str | None = None
    name: str | None = None
    resource: "Block | None" = None


@attrs.define(eq=False, repr=False, slots=False)
class Chunk:
    content: Block
    message_id: str | None = None


@attrs.define(eq=False, repr=False, slots=False)
class ToolContent:
    type: str = "content"
    content: Block | None = None
    path: str | None = None
    old_text: str | None = None
    new_text: str = ""
    terminal_id: str | None = None


@attrs.define(eq=False, repr=False, slots=False)
class ToolCall:
    tool_call_id: str
    title: str | None = None
    name: str | None = None
    kind: str | None = None
    status: str | None = None
    content: tuple[ToolContent, ...] | None = None
    locations: tuple[Location, ...] | None = None
    raw_input: Any = None
    raw_output: Any = None

    @property
    def diffs(self) -> tuple[Diff, ...]:
        return tuple(
            Diff(item.path, item.old_text, item.new_text)
            for item in self.content or ()
            if item.type == "diff" and item.path
        )

    @property
    def output(self) -> str | None:
        blocks = [
            item.content.resource or item.content for item in self.content or () if item.content
        ]
        if texts := [block.text for block in blocks if block.text is not None]:
            return "\n".join(texts)
        return self.raw_output if isinstance(self.raw_output, str) else None

    def merged(self, news: "ToolCall") -> "ToolCall":
        """This call, with the fields that `news` gives."""
        old, new = attrs.astuple(self, recurse=False), attrs.astuple(news, recurse=False)
        return ToolCall(*(was if now is None else now for was, now in zip(old, new, strict=True)))


@attrs.define(eq=False, repr=False, slots=False)
class Plan:
    entries: tuple[PlanEntry, ...] = ()


@attrs.define(eq=False, repr=False, slots=False)
class Usage:
    used: int
    size: int
    cost: Cost | None = None


@attrs.define(eq=False, repr=False, slots=False)
class Notice:
    title: str
    severity: str = "warning"
    description: str | None = None


@attrs.define(eq=False, repr=False, slots=False)
class PermissionOption:
    option_id: str
    kind: str


@attrs.define(eq=False, repr=False, slots=False)
class Permission:
    tool_call: ToolCall = attrs.Factory(lambda: ToolCall(""))
    options: tuple[PermissionOption, ...] = ()


@attrs.define(eq=False, repr=False, slots=False)
class Elicitation:
    message: str
    mode: str = "form"
    requested_schema: Json = attrs.Factory(dict)


@attrs.define(eq=False, repr=False, slots=False)
class FileAccess:
    path: str
    content: str | None = None
    line: int | None = None
    limit: int | None = None


@attrs.define(eq=False, repr=False, slots=False)
class NewTerminal:
    command: str
    args: tuple[str, ...] = ()
    cwd: str | None = None
    output_byte_limit: int | None = None


def read(value: object, kind: type[T]) -> T:
    """Read an attrs class from camelCase JSON. ValueError if a field with no default is bad."""
    structure: Callable[[object, type[T]], T] = _reader(kind)  # type: ignore[arg-type]
    try:
        return structure(value if type(value) is dict else {}, kind)
    except _BAD as error:
        raise ValueError(f"not a valid {kind.__name__}") from error


def warm_up() -> None:
    """Import cattrs and compile the first readers now, while an agent is busy starting."""
    for kind in (Initialized, SessionState, Answer):
        _reader(kind)


_BAD = (KeyError, TypeError, ValueError, OverflowError, RecursionError)
_Hook = Callable[[Any, Any], Any]


@functools.cache
def _reader(kind: type) -> _Hook:
    return _converter().get_structure_hook(kind)


@functools.cache
def _converter() -> "cattrs.Converter":
    import cattrs  # Slow to import, and not needed until there is an agent.

    converter = cattrs.Converter(detailed_validation=False)

    def hook_for(kind: Any) -> _Hook:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is types.UnionType:  # Always `X | None`, and None is then the default.
            return hook_for(arguments[0])
        if origin is tuple:
            return _items(hook_for(arguments[0]))
        if attrs.has(kind):
            return lambda value, _: converter.structure(_exactly(value, dict), kind)
        if kind is Any:
            return lambda value, _: value
        if kind is float:
            return lambda value, _: float(_exactly(value, int | float))
        return lambda value, _: _exactly(value, origin or kind)

    @converter.register_structure_hook_factory(attrs.has)
    def for_class(kind: type) -> _Hook:
        overrides: dict[str, Any] = {
            field.name: cattrs.override(
                rename=_camel_case(field.name),
                struct_hook=_or_default(hook_for(field.type), field.default),
            )
            for field in attrs.fields(attrs.resolve_types(kind))
        }
        return cattrs.gen.make_dict_structure_fn(kind, converter, **overrides)

    return converter


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))


def _exactly(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _items(hook: _Hook) -> _Hook:
    lenient = _or_default(hook, None)
    return lambda value, _: tuple(
        item for raw in _exactly(value, list) if (item := lenient(raw, None)) is not None
    )


def _or_default(hook: _Hook, default: Any) -> _Hook:
    def lenient(value: Any, kind: Any) -> Any:
        try:
            return hook(value, kind)
        except _BAD:
            return default.factory() if hasattr(default, "factory") else default

    return hook if default is attrs.NOTHING else lenient
