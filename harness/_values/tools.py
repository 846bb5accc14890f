"""What a Python function needs in order to be an agent's tool."""

import inspect
import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import attrs

# Models' APIs take 64 characters, and agents put up to 10 of their own in front.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,53}")


class ToolError(Exception):
    """Raise this from a tool to tell the model what went wrong.

    The text of any other exception is logged, and kept from the model.
    """


@attrs.frozen
class ToolContext:
    """On whose behalf a tool is being called.

    Attributes:
        session: The session's name, or None for a throwaway session.
        principal: The prompt's principal, if it has one.
    """

    session: str | None
    principal: str | None


CURRENT_CALL: ContextVar[ToolContext] = ContextVar("harness.current_call")


def current_call() -> ToolContext:
    """The session and principal of the tool call that is running.

    Raises:
        RuntimeError: The caller is not a tool that an agent has called.
    """
    if context := CURRENT_CALL.get(None):
        return context
    raise RuntimeError("current_call() works only inside a tool that an agent has called")


def check_tools(value: Iterable[Callable[..., Any]]) -> tuple[Callable[..., Any], ...]:
    if not isinstance(value, Iterable) or not all(map(callable, tools := tuple(value))):
        raise ValueError("tools must be a list of functions")
    names: set[str] = set()
    for tool in tools:
        name = getattr(tool, "__name__", "")
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"bad tool name {name or type(tool).__name__!r}: a tool is a `def` or a method, "
                "named with 1 to 54 ASCII letters, digits or '_'"
            )
        if name in names:
            raise ValueError(f"two tools are named {name!r}: give each its own name")
        names.add(name)
        _check_signature(tool, name)
    return tools


def _check_signature(tool: Callable[..., Any], name: str) -> None:
    if inspect.isgeneratorfunction(tool) or inspect.isasyncgenfunction(tool):
        raise ValueError(f"tool {name!r} is a generator: it must return its result")
    for parameter in inspect.signature(tool).parameters.values():
        what = f"parameter {parameter.name!r} of tool {name!r}"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"{what} must be one value that can be passed by name")
        if parameter.annotation is parameter.empty:
            raise ValueError(f"{what} needs a type annotation, from which its schema is made")
