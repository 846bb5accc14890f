"""An agent tells of a tool call in pieces. This merges them and makes the events."""

from .._acp.messages import ToolCall
from .._values.events import Event, ToolCallStarted, ToolCallUpdated
from .turn import TurnState

FINISHED = ("completed", "failed")
_FINISHED_SIZE = 400


def tool_events(turn: TurnState, news: ToolCall, size: int) -> list[Event]:
    id = news.tool_call_id
    known = turn.tool_calls.get(id)
    call = known.merged(news) if known else news
    status = call.status or "pending"
    locations = news.locations or ()

    events: list[Event] = []
    if not known:
        title, kind = call.title or call.name or "", call.kind or "other"
        events.append(ToolCallStarted(id, title, kind, call.name, call.raw_input, locations))
    if known or status != "pending" or news.content:
        events.append(
            ToolCallUpdated(
                id, status, news.output, news.diffs, news.title, news.raw_input, locations
            )
        )

    held = turn.tool_call_sizes.get(id, 0)
    if status in FINISHED:
        call, size = ToolCall(id, status=status), _FINISHED_SIZE
    else:
        size = max(size, held)
    turn.tool_calls[id], turn.tool_call_sizes[id] = call, size
    turn.hold(size - held)
    return events
