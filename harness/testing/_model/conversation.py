"""Telling what the user said from what the agent says in the user's name."""

import re
from collections.abc import Sequence
from typing import NamedTuple

Message = tuple[str, str]

# What agents add to user messages, or send as one.
_ADDED = re.compile(
    r"<(system-reminder|environment_context|session_context|turn_aborted)>.*?</\1>"
    r"|\AYour last response hit the output token limit.*",
    re.DOTALL,
)
# What follows a prompt, and so parts a cancelled one from the next when the agent joins them.
_END_OF_PROMPT = re.compile(
    r"<turn-context>.*?</turn-context>|\[Request interrupted by user[^\]]*\]", re.DOTALL
)


class Turn(NamedTuple):
    prompt: str
    tool_results: tuple[str, ...]


def current_turn(messages: Sequence[Message]) -> Turn:
    """Find the user's latest prompt and the tool results that follow it."""
    prompt = ""
    results: list[str] = []
    for role, text in reversed(messages):
        if role == "tool":
            results.append(text)
        elif role == "user" and (prompt := _users_own(text)):
            break
    return Turn(prompt, tuple(reversed(results)))


def _users_own(text: str) -> str:
    prompts = [piece.strip() for piece in _END_OF_PROMPT.split(_ADDED.sub("", text))]
    return next(filter(None, reversed(prompts)), "")
