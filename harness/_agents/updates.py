"""Reads and builds the updates that adapters rewrite."""

from collections.abc import Iterable
from typing import Any

from .._util.aliases import Json
from .._values.errors import UnsupportedOperation


def dig(value: Any, *keys: str | int) -> Any:
    """The value at a path of keys, or None."""
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value


def refuse_binary(blocks: list[Json], agent: str, but: str = "") -> None:
    """For an agent that offers `embeddedContext`, and yet drops binary resources unsaid."""
    for resource in (block["resource"] for block in blocks if block["type"] == "resource"):
        if "blob" in resource and (kind := resource.get("mimeType", "binary")) != but:
            raise UnsupportedOperation(f"{agent} takes no {kind} attachment", "session/prompt")


def said(update: Json) -> str:
    """The text of a chunk of the answer, and "" for any other update."""
    if dig(update, "sessionUpdate") != "agent_message_chunk":
        return ""
    text = dig(update, "content", "text")
    return text if isinstance(text, str) else ""


def notice(text: str, severity: str = "warning") -> Json:
    return {"sessionUpdate": "notice", "title": text.strip(), "severity": severity}


def plan(entries: Iterable[Json]) -> Json:
    return {"sessionUpdate": "plan", "entries": list(entries)}


def text_content(text: str) -> list[Json]:
    return [{"type": "content", "content": {"type": "text", "text": text}}]
