"""What the model APIs have in common."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Protocol

import attrs

from .conversation import Message
from .script import DialectName, Reply

Json = dict[str, Any]

INPUT_TOKENS = 100
OUTPUT_TOKENS = 10
SIGNATURE = "c2NyaXB0ZWQ="  # Agents hand a thought's signature back unread.


@attrs.frozen
class Event:
    """A server-sent event. `chunk` marks those that carry a chunk of the reply's text."""

    data: Json | str
    name: str | None = None
    chunk: bool = False

    def encode(self) -> bytes:
        data = self.data if isinstance(self.data, str) else json.dumps(self.data)
        name = f"event: {self.name}\n" if self.name else ""
        return f"{name}data: {data}\n\n".encode()


class Dialect(Protocol):
    """One model API. `serial` makes the ids in a response unique."""

    name: ClassVar[DialectName]

    def messages(self, body: Json) -> Iterator[Message]: ...

    def tools(self, body: Json) -> Iterator[str]: ...

    def schema(self, body: Json) -> Json | None:
        """The JSON schema that the answer must fit, if there is one."""

    def error(self, status: int, message: str) -> Json: ...

    def whole(self, reply: Reply, model: str, serial: str) -> Json: ...

    def opening(self, reply: Reply, model: str, serial: str) -> Iterable[Event]:
        """The stream up to the last chunk of text, where a hanging reply stops."""

    def closing(self, reply: Reply, model: str, serial: str) -> Iterable[Event]:
        """The rest of the stream."""


def typed_event(kind: str, *, chunk: bool = False, **fields: object) -> Event:
    return Event({"type": kind, **fields}, kind, chunk)


def text_of(content: object) -> str:
    """The text in a string, a content block or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if isinstance(content, dict):
        return text_of(content.get("text") or content.get("content"))
    return content if isinstance(content, str) else ""


def openai_role(role: str) -> str:
    return "system" if role == "developer" else role


def openai_error(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
