"""An agent tells of a tool call in pieces. This merges them and makes the events."""

from .._util.aliases import Json
from .._values.events import Event, ToolCallStarted, ToolCallUpdated
from . import messages
from .sizes import EVENT_OVERHEAD, size_of

_FINISHED = ("completed", "failed")


class ToolCalls(dict[str, messages.ToolCall]):
    """One turn's calls, by id. A finished call keeps only its status."""

    def __init__(self) -> None:
        self._sizes: dict[str, dict[str, int]] = {}  # Of each field that a call keeps.

    @property
    def any_unfinished(self) -> bool:
        return any(call.status not in _FINISHED for call in self.values())

    def merge(self, update: Json) -> tuple[list[Event], int, int]:
        """The update's events, the size of each, and how much more the calls now hold."""
        sizes = {field: size_of(value) for field, value in update.items() if value is not None}
        news = messages.read(update, messages.ToolCall)
        id, locations = news.tool_call_id, news.locations or ()
        known, held = self.get(id), self._sizes.get(id, {})
        call = known.merged(news) if known else news
        status = call.status or "pending"
        if status in _FINISHED:
            self[id] = messages.ToolCall(id, status=status)
            kept = {"toolCallId": 2 * sizes["toolCallId"]}  # The key may be another copy.
        else:
            self[id], kept = call, held | sizes
        self._sizes[id] = kept
        growth = sum(kept.values()) - sum(held.values()) + (0 if known else 2 * EVENT_OVERHEAD)

        events: list[Event] = []
        if not known:
            title, kind = call.title or call.name or "", call.kind or "other"
            events.append(ToolCallStarted(id, title, kind, call.name, call.raw_input, locations))
        if known or status != "pending" or news.content:
            details = (news.output, news.diffs, news.title, news.raw_input, locations)
            events.append(ToolCallUpdated(id, status, *details))
        return events, sum(sizes.values()) + EVENT_OVERHEAD, growth
