"""Turns one session's updates into the running turn's events, or drops them."""

import binascii
from collections.abc import Callable
from typing import Any, Protocol

from .._util.aliases import Json
from .._values import events
from .._values.errors import HarnessError, LimitExceeded
from . import messages
from .codec import Torn, whole
from .seen_ids import SeenIds
from .sizes import EVENT_OVERHEAD, size_of
from .tool_calls import ToolCalls

_TITLE_CHARS = 2000
_TEXT_EVENTS: dict[str, Callable[[str], events.Thought | events.UserText]] = {
    "agent_thought_chunk": events.Thought,
    "user_message_chunk": events.UserText,
}


class Output(Protocol):
    """Takes one turn's events. It raises `LimitExceeded` when it holds too much."""

    tool_calls: ToolCalls

    def heard(self) -> None: ...

    def add_text(self, text: str) -> None: ...

    def add(self, event: events.Event | events.UserText, size: int) -> None: ...

    def hold(self, size: int) -> None: ...

    def finish(self, outcome: events.Failed) -> None: ...


class Options(Protocol):
    def absorb(self, state: messages.SessionState) -> None: ...

    def mode_changed(self, mode_id: str) -> None: ...


class Audience(Protocol):
    @property
    def output(self) -> Output | None: ...

    def on_failure(self, error: HarnessError) -> None: ...


class Updates:
    """Updates carry no turn id: they go to the session's `output`, or to a history being loaded."""

    title: str | None = None
    usage: events.UsageUpdated | None = None
    _history: Output | None = None
    _message_id: object = None

    def __init__(
        self, audience: Audience, options: Options, ids: SeenIds, notice: Callable[[str, str], None]
    ) -> None:
        self.ids = ids
        self._audience = audience
        self._options = options
        self._notice = notice
        self._half_pairs: dict[str, str] = {}  # The first half of a character, by kind of chunk.

    def begin(self, history: Output | None = None) -> None:
        self.ids.next_turn()
        self._history, self._message_id = history, None
        self._half_pairs.clear()

    def finish(self) -> None:
        """The agent has said all that it will in this turn or replay."""
        while self._half_pairs:
            kind, _ = self._half_pairs.popitem()
            self.receive({"sessionUpdate": kind, "content": {"type": "text", "text": "\ufffd"}})
        self._history = None

    def emit(self, update: Json) -> None:
        self.receive(update)

    def receive(self, update: Any) -> str | None:
        """A `Route`."""
        output = self._history or self._audience.output
        try:
            # Nearly all traffic is text, and cattrs would halve its rate: so this one is by hand.
            try:
                content = update["content"]
                text = content["text"]
                plain = update["sessionUpdate"] == "agent_message_chunk" and type(text) is str
                plain = plain and content["type"] == "text" and not self._half_pairs
            except (KeyError, TypeError):
                plain = False
            if plain:
                id = update.get("messageId")
                if (id != self._message_id and not self._enter_message(id)) or not output:
                    return text  # type: ignore[no-any-return]
                if text:
                    output.add_text(text)
            elif type(update) is dict:
                self._translate(update, output)
        except ValueError:  # A required field is missing: skip the update.
            pass
        except LimitExceeded as error:
            if self._history:
                self._history.finish(events.Failed(error))
                self._history = None
            else:
                self._audience.on_failure(error)
        return None

    def _translate(self, update: Json, output: Output | None) -> None:
        if output:
            output.heard()
        event: events.Event | None = None
        match kind := update.get("sessionUpdate"):
            case "agent_message_chunk" | "agent_thought_chunk" | "user_message_chunk":
                if self._enter_message(update.get("messageId")) and output:
                    event = self._chunk(kind, update, output)
            case "tool_call" | "tool_call_update":
                id = update.get("toolCallId")
                if isinstance(id, str) and (kind == "tool_call" or not self.ids.is_old(id)):
                    self.ids.add(id)
                    if output:
                        news, size, growth = output.tool_calls.merge(update)
                        output.hold(growth)
                        for each in news:
                            output.add(each, size)
            case "plan" if output:
                event = events.PlanUpdated(messages.read(update, messages.Plan).entries)
            case "current_mode_update" if isinstance(mode := update.get("currentModeId"), str):
                self._options.mode_changed(mode)
                event = events.ModeChanged(mode)
            case "config_option_update":
                state = messages.read(update, messages.SessionState)
                self._options.absorb(state)
                event = events.ConfigChanged(tuple(map(_option, state.config_options or ())))
            case "usage_update":
                usage = messages.read(update, messages.Usage)
                event = self.usage = events.UsageUpdated(usage.used, usage.size, usage.cost)
            case "session_info_update" if isinstance(title := update.get("title", 0), str | None):
                self.title = title and title[:_TITLE_CHARS]
            case "notice":
                notice = messages.read(update, messages.Notice)
                text = ": ".join(filter(None, (notice.title, notice.description)))
                self._notice(text, notice.severity)
        if event and output:
            output.add(event, size_of(update) + EVENT_OVERHEAD)

    def _chunk(self, kind: str, update: Json, output: Output) -> events.Attachment | None:
        block = messages.read(update, messages.Chunk).content
        if kind == "user_message_chunk" and not self._history:
            return None
        if block.type != "text":
            return _attachment(block) if kind == "agent_message_chunk" else None
        if block.text:
            self._text(kind, block.text, output)
        return None

    def _text(self, kind: str, text: str, output: Output) -> None:
        """Deliver text. JavaScript agents can cut a character in two, between its surrogates."""
        if isinstance(text, Torn) or kind in self._half_pairs:
            raw = self._half_pairs.pop(kind, "") + (text.raw if isinstance(text, Torn) else text)
            if "\ud800" <= raw[-1] <= "\udbff":
                raw, self._half_pairs[kind] = raw[:-1], raw[-1]
            text = whole(raw)
        if text and kind == "agent_message_chunk":
            output.add_text(text)
        elif text:
            output.add(_TEXT_EVENTS[kind](text), text.__sizeof__() + EVENT_OVERHEAD)

    def _enter_message(self, id: object) -> bool:
        """Note the message that a chunk belongs to. False if it is from an earlier turn."""
        if isinstance(id, str) and id and self.ids.of_messages:
            if self.ids.is_old(id):
                return False
            self.ids.add(id)
        self._message_id = id
        return True


def _option(option: messages.Option) -> events.ConfigOption:
    value = option.current_value if isinstance(option.current_value, str | bool) else None
    return events.ConfigOption(option.id, option.name, option.category, value, (*option.choices,))


def _attachment(block: messages.Block) -> events.Attachment:
    body = block.resource or block
    encoded = body.data or body.blob
    data = binascii.a2b_base64(encoded) if encoded else None
    return events.Attachment(block.type, body.mime_type, body.uri, body.name, data, body.text)
