"""What a client can tell about its agent, its sessions and itself."""

import enum
from collections.abc import Mapping

import attrs


class Operation(enum.StrEnum):
    """What an agent may offer for its stored conversations. The value is the ACP method."""

    LIST = "session/list"
    LOAD = "session/load"
    RESUME = "session/resume"
    FORK = "session/fork"
    DELETE = "session/delete"
    CLOSE = "session/close"


@attrs.frozen
class HarnessInfo:
    """What the agent calls itself."""

    name: str
    version: str = ""
    title: str | None = None


@attrs.frozen
class StoredSession:
    """A conversation that the agent keeps. `updated_at` is its ISO 8601 text."""

    id: str
    title: str | None = None
    updated_at: str | None = None


@attrs.frozen
class Resolution:
    """How one option was settled.

    `mechanism` is the ACP method that applied it, "launch" where the session opened with it
    already, or None where it could not be applied.
    """

    option: str
    requested: str
    applied: str | None
    mechanism: str | None


@attrs.frozen
class Configuration:
    """The model, mode and provider that a session really has.

    Attributes:
        resolutions: For each option that was asked for, how it was settled.
        current: The value of each option, where the agent tells.
        offered: The values that the agent offers for each option.
    """

    resolutions: Mapping[str, Resolution] = attrs.field(factory=dict)
    current: Mapping[str, str] = attrs.field(factory=dict)
    offered: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)

    def applied(self, option: str) -> str | None:
        """The value of "model", "mode" or "provider" that is in force, or None if unknown."""
        if option not in ("model", "mode", "provider"):
            raise ValueError(f"unknown option {option!r}: use 'model', 'mode' or 'provider'")
        return self.current.get(option)

    @property
    def unsupported(self) -> tuple[str, ...]:
        """The options that were asked for and could not be applied."""
        return tuple(name for name, how in self.resolutions.items() if how.mechanism is None)


@attrs.frozen
class Session:
    """A named session as it stood when you asked. `id` is the agent's id for its conversation."""

    name: str
    principal: str | None
    id: str
    configuration: Configuration
    title: str | None = None
    context_used: int | None = None
    context_size: int | None = None


@attrs.frozen
class Statistics:
    """A client's load at one moment."""

    processes: int
    sessions: int
    running_turns: int
    waiting_turns: int
