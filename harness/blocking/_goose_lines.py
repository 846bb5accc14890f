"""A turn's events as the JSON lines that users of the goose wrapper parse."""

import json
from typing import Any

from .. import Completed, Event, Failed, Text, Thought, ToolCallStarted, ToolCallUpdated


class GooseLines:
    """Renders one turn. The lines are ASCII and have no line ending.

    A tool's request line holds its arguments, which many agents give only in a later update. So
    that line waits for them, at most until the call runs or the agent goes on talking.
    """

    def __init__(self, runtime_id: str) -> None:
        self._runtime_id = runtime_id
        self._unannounced: dict[str, str] = {}  # Each call's name, by its id.
        self._unfinished: set[str] = set()

    def render(self, event: Event) -> list[str]:
        """The lines for the turn's next event. Those of a terminal event end in `complete`."""
        return [json.dumps(line, separators=(",", ":")) for line in self._lines(event)]

    def _lines(self, event: Event) -> list[dict[str, Any]]:
        match event:
            case Text(text):
                return [*self._overdue(), _message("assistant", type="text", text=text)]
            case Thought(text):
                return [*self._overdue(), self._notification(text)]
            case ToolCallStarted(id):
                self._unannounced[id] = event.name or event.title
                self._unfinished.add(id)
                return [self._request(id, event.input)] if event.input else []
            case ToolCallUpdated(id, status):
                lines = []
                if id in self._unannounced and (event.input or status != "pending"):
                    lines.append(self._request(id, event.input))
                if id in self._unfinished and status in ("completed", "failed"):
                    self._unfinished.remove(id)
                    failed = status == "failed"
                    lines.append(_message("user", type="toolResponse", id=id, is_error=failed))
                return lines
            case Completed(usage=usage):
                return [*self._overdue(), _complete(usage.total_tokens if usage else 0)]
            case Failed(cause):
                return [*self._overdue(), self._notification(str(cause)), _complete(0)]
        return []

    def _overdue(self) -> list[dict[str, Any]]:
        return [self._request(id, None) for id in list(self._unannounced)]

    def _request(self, id: str, input: Any) -> dict[str, Any]:
        arguments = input if isinstance(input, dict) else {"input": input} if input else {}
        value = {"name": self._unannounced.pop(id), "arguments": arguments}
        call = {"status": "success", "value": value}
        return _message("assistant", type="toolRequest", id=id, toolCall=call)

    def _notification(self, text: str) -> dict[str, Any]:
        return {"type": "notification", "extension_id": self._runtime_id, "data": {"message": text}}


def _message(role: str, **item: Any) -> dict[str, Any]:
    return {"type": "message", "message": {"role": role, "content": [item]}}


def _complete(total_tokens: int) -> dict[str, Any]:
    return {"type": "complete", "total_tokens": total_tokens}
