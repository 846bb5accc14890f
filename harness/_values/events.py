"""What a turn reports. Words that the agent chooses, such as `kind`, pass through as strings."""

import enum
from typing import Any, ClassVar, Literal, TypeAlias

import attrs

from .errors import HarnessError


class StopReason(enum.StrEnum):
    """Why the agent ended a turn. Members compare equal to ACP's strings.

    `PERMISSION_DENIED` is ours: the agent stopped at each refusal, though it was asked to go on.
    """

    END_TURN = "end_turn"
    MAX_TOKENS = "max_tokens"
    MAX_TURN_REQUESTS = "max_turn_requests"
    REFUSAL = "refusal"
    CANCELLED = "cancelled"
    PERMISSION_DENIED = "permission_denied"


@attrs.frozen
class TokenUsage:
    """The tokens of one turn, as the agent counts them."""

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    thought_tokens: int | None = None
    cached_read_tokens: int | None = None
    cached_write_tokens: int | None = None


@attrs.frozen
class Cost:
    """An amount of money, with its ISO 4217 currency."""

    amount: float
    currency: str


@attrs.frozen
class Location:
    """A file that a tool call touches."""

    path: str
    line: int | None = None


@attrs.frozen
class Diff:
    """A change to a file. `old_text` is None where the file is new."""

    path: str
    old_text: str | None
    new_text: str


@attrs.frozen
class PlanEntry:
    """One step of a plan. `status` is "pending", "in_progress" or "completed"."""

    content: str
    status: str = "pending"
    priority: str = "medium"


@attrs.frozen
class ConfigOption:
    """One of the agent's session options, its value and the values it offers."""

    id: str
    name: str
    category: str | None
    value: str | bool | None
    choices: tuple[str, ...] = ()


@attrs.frozen
class Notice:
    """Something the agent reported that is no part of an answer, such as a failed MCP server."""

    text: str
    severity: str = "warning"


@attrs.frozen
class UserText:
    """What the user said. Only a replayed history holds these."""

    text: str


class _Progress:
    __slots__ = ()
    terminal: ClassVar[Literal[False]] = False


@attrs.frozen
class Text(_Progress):
    """The next piece of the answer."""

    text: str


@attrs.frozen
class Thought(_Progress):
    """The next piece of the agent's reasoning, which is no part of the answer."""

    text: str


@attrs.frozen
class Attachment(_Progress):
    """A part of the answer that is not text: an "image", "audio", "resource" or "resource_link"."""

    kind: str
    mime_type: str | None = None
    uri: str | None = None
    name: str | None = None
    data: bytes | None = attrs.field(default=None, repr=False)
    text: str | None = attrs.field(default=None, repr=False)


@attrs.frozen
class ToolCallStarted(_Progress):
    """A tool call began. It comes before any update with the same `id`."""

    id: str
    title: str
    kind: str = "other"
    name: str | None = None
    input: Any = None
    locations: tuple[Location, ...] = ()


@attrs.frozen
class ToolCallUpdated(_Progress):
    """A tool call moved on. Many agents give `input` and `locations` only here."""

    id: str
    status: str
    output: str | None = None
    diffs: tuple[Diff, ...] = ()
    title: str | None = None
    input: Any = None
    locations: tuple[Location, ...] = ()


@attrs.frozen
class PlanUpdated(_Progress):
    """The agent's whole plan, which replaces the earlier one."""

    entries: tuple[PlanEntry, ...]


@attrs.frozen
class ConfigChanged(_Progress):
    """The agent changed its session options."""

    options: tuple[ConfigOption, ...]


@attrs.frozen
class ModeChanged(_Progress):
    """The agent changed its mode."""

    mode_id: str


@attrs.frozen
class UsageUpdated(_Progress):
    """How full the context window is, and what the whole session has cost."""

    context_used: int
    context_size: int
    cost: Cost | None = None


@attrs.frozen
class Completed:
    """The agent finished. `reason` is a `StopReason`, or the agent's own word for another."""

    terminal: ClassVar[Literal[True]] = True
    reason: StopReason | str
    usage: TokenUsage | None = None


@attrs.frozen
class Failed:
    """The turn ended any other way: an error, a timeout, a lost agent or a cancel."""

    terminal: ClassVar[Literal[True]] = True
    cause: HarnessError


Event: TypeAlias = (
    Text
    | Thought
    | Attachment
    | ToolCallStarted
    | ToolCallUpdated
    | PlanUpdated
    | ConfigChanged
    | ModeChanged
    | UsageUpdated
    | Completed
    | Failed
)


def total_usage(first: TokenUsage | None, second: TokenUsage | None) -> TokenUsage | None:
    if not (first and second):
        return first or second
    pairs = zip(attrs.astuple(first), attrs.astuple(second), strict=True)
    counts: list[Any] = [None if a is b is None else (a or 0) + (b or 0) for a, b in pairs]
    return TokenUsage(*counts)
