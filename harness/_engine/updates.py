"""Turns one session's updates into the running turn's events, or drops them."""

import binascii
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import orjson

from .._acp import messages
from .._acp.codec import Torn, whole
from .._util.aliases import Json
from .._values import events
from .options import Negotiator, public_options
from .seen_ids import SeenIds
from .services import Services
from .tool_calls import tool_events
from .turn import TurnState

_EVENT_OVERHEAD = 400
_TEXT_EVENTS: dict[str, Callable[[str], events.Thought | events.UserText]] = {
    "agent_thought_chunk": events.Thought,
    "user_message_chunk": events.UserText,
}


class Updates:
    """Updates carry no turn id: they go to `turn`, and while that is None, nowhere."""

    def __init__(self, services: Services, options: Negotiator, ids: SeenIds) -> None:
        self.turn: TurnState | None = None
        self.title: str | None = None
        self.usage: events.UsageUpdated | None = None
        self._services = services
        self._options = options
        self._replaying = False
        self._ids = ids
        self._message_id: object = None
        self._half_pairs: dict[str, str] = {}  # The first half of a character, by kind of chunk.

    def begin(self, turn: TurnState, *, replaying: bool = False) -> None:
        self.turn = turn
        self._replaying = replaying
        self._ids.next_turn()
        self._message_id = None
        self._half_pairs.clear()

    def finish(self) -> None:
        """The agent has said all that it will in this turn."""
        for kind in list(self._half_pairs):
            self._text(kind, "")

    def receive(self, update: Any) -> str | None:
        """A `Route`."""
        # Nearly all traffic is text, and cattrs would halve its rate: so this one is by hand.
        try:
            if update["sessionUpdate"] == "agent_message_chunk":
                content = update["content"]
                text = content["text"]
                if type(text) is str and content["type"] == "text" and not self._half_pairs:
                    id = update.get("messageId")
                    if (id != self._message_id and not self._enter_message(id)) or not self.turn:
                        return text
                    if text:
                        self.turn.add_text(text)
                    return None
        except (KeyError, TypeError):
            pass
        if type(update) is dict:
            if self.turn:
                self.turn.heard()
            with suppress(ValueError):  # A required field is missing: skip the update.
                self._translate(update)
        return None

    def _translate(self, update: Json) -> None:
        match kind := update.get("sessionUpdate"):
            case "agent_message_chunk" | "agent_thought_chunk" | "user_message_chunk":
                if self._enter_message(update.get("messageId")) and self.turn:
                    self._chunk(kind, update)
            case "tool_call" | "tool_call_update":
                self._tool_call(update, starts=kind == "tool_call")
            case "plan" if self.turn:
                self._add(events.PlanUpdated(messages.read(update, messages.Plan).entries), update)
            case "current_mode_update" if isinstance(mode := update.get("currentModeId"), str):
                self._options.mode_changed(mode)
                self._add(events.ModeChanged(mode), update)
            case "config_option_update":
                state = messages.read(update, messages.SessionState)
                self._options.absorb(state)
                self._add(events.ConfigChanged(public_options(state.config_options or ())), update)
            case "usage_update":
                usage = messages.read(update, messages.Usage)
                self.usage = events.UsageUpdated(usage.used, usage.size, usage.cost)
                self._add(self.usage, update)
            case "session_info_update" if isinstance(update.get("title", 0), str | None):
                self.title = update["title"]
            case "notice":
                notice = messages.read(update, messages.Notice)
                text = ": ".join(filter(None, (notice.title, notice.description)))
                self._services.notice(text, notice.severity)

    def _chunk(self, kind: str, update: Json) -> None:
        block = messages.read(update, messages.Chunk).content
        if kind == "user_message_chunk" and not self._replaying:
            return
        if block.type == "text":
            if block.text:
                self._text(kind, block.text)
        elif kind == "agent_message_chunk":
            self._add(_attachment(block), update)

    def _text(self, kind: str, text: str) -> None:
        """Deliver text. JavaScript agents can cut a character in two, between its surrogates."""
        if isinstance(text, Torn) or kind in self._half_pairs:
            raw = self._half_pairs.pop(kind, "") + (text.raw if isinstance(text, Torn) else text)
            if text and "\ud800" <= raw[-1] <= "\udbff":
                raw, self._half_pairs[kind] = raw[:-1], raw[-1]
            text = whole(raw)
        if text and self.turn:
            if kind == "agent_message_chunk":
                self.turn.add_text(text)
            else:
                self.turn.add(_TEXT_EVENTS[kind](text), text.__sizeof__() + _EVENT_OVERHEAD)

    def _tool_call(self, update: Json, *, starts: bool) -> None:
        id = update.get("toolCallId")
        if not isinstance(id, str) or (self._ids.is_old(id) and not starts):
            return
        self._ids.add(id)
        if turn := self.turn:
            size = size_of(update)
            for event in tool_events(turn, messages.read(update, messages.ToolCall), size):
                if turn.outcome is None:
                    turn.add(event, size)

    def _add(self, event: events.Event, update: Json) -> None:
        if self.turn:
            self.turn.add(event, size_of(update))

    def _enter_message(self, id: object) -> bool:
        """Note the message that a chunk belongs to. False if it is from an earlier turn."""
        if isinstance(id, str) and id and self._services.runtime.message_ids_are_unique:
            if self._ids.is_old(id):
                return False
            self._ids.add(id)
        self._message_id = id
        return True


def size_of(update: Json) -> int:
    try:
        return len(orjson.dumps(update)) + _EVENT_OVERHEAD
    except TypeError:
        raise ValueError("nested too deeply") from None


def _attachment(block: messages.Block) -> events.Attachment:
    body = block.resource or block
    encoded = body.data or body.blob
    data = binascii.a2b_base64(encoded) if encoded else None
    return events.Attachment(block.type, body.mime_type, body.uri, body.name, data, body.text)
