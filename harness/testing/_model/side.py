"""The requests an agent makes for itself: titles, summaries, routing and reviews."""

import json

from .dialect import Json
from .script import ModelRequest, Reply

_TITLE = "Scripted title"


def side_reply(request: ModelRequest, schema: Json | None) -> Reply | None:
    """Answer a side request. Return None for a request that belongs to a turn."""
    if schema is not None:
        return Reply(json.dumps(_example(schema)))
    return None if request.tools else Reply(_TITLE)


def _example(schema: Json) -> object:
    """A value that fits a simple schema."""
    if "enum" in schema:
        # Not the first: a review's choices are "allow" and then "deny".
        return schema["enum"][-1]
    match str(schema.get("type")).lower():
        case "object":
            return {name: _example(field) for name, field in schema.get("properties", {}).items()}
        case "array":
            return []
        case "integer" | "number":
            return 1
        case "boolean":
            return False
        case _:
            return _TITLE
