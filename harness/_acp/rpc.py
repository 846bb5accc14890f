"""JSON-RPC with no I/O and no tasks: every line of a read is dispatched on the spot."""

import copy
import json
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import orjson
import trio

from .._util.aliases import Json
from .._values.errors import AgentError, AuthRequired, HarnessError
from . import messages
from .codec import SHORT_BYTES, Torn, decode_leniently, decode_long, encode

NOT_FOUND = -32002
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REQUEST_CANCELLED = -32800
_RPC_KEYS = frozenset(["jsonrpc", "method", "result"])  # A log line may be JSON too.
_AUTH_CODES = (-32000, 401)

Reply: TypeAlias = Json | HarnessError
Route: TypeAlias = Callable[[Any], str | None]
"""Takes one session's updates. Returns the text of a chunk that it had no turn for."""


class RequestError(Exception):
    """Raised while serving an agent's request, to answer it with an error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Request:
    """A request from the agent. Only the first answer goes out."""

    def __init__(self, peer: "Peer", id: object, method: str, params: Json) -> None:
        self.method = method
        self.params = params
        self.scope = trio.CancelScope()  # Cancelled once the request has its answer.
        self._peer = peer
        self._id = id
        peer.open_requests[self] = id

    def answer(self, result: Json) -> None:
        self._respond({"result": result})

    def refuse(self, code: int, message: str) -> None:
        self._respond({"error": {"code": code, "message": message}})

    def cancel(self) -> None:
        if self.method == "session/request_permission":
            self.answer({"outcome": {"outcome": "cancelled"}})
        elif self.method == "elicitation/create":
            self.answer({"action": "cancel"})
        else:
            self.refuse(REQUEST_CANCELLED, "Request cancelled")

    def _respond(self, body: Json) -> None:
        if self in self._peer.open_requests:
            self._peer.write(encode({"jsonrpc": "2.0", "id": self._id, **body}))
            del self._peer.open_requests[self]
            self.scope.cancel()


class Handler(Protocol):
    """Takes whatever a `Peer` cannot match to a call or a route. No method may block."""

    def on_request(self, request: Request) -> None: ...

    def on_notification(self, method: str, params: Json) -> None: ...

    def on_stray_line(self, line: bytes) -> None: ...


class Peer:
    """Our end of one agent's connection."""

    def __init__(
        self, write: Callable[[bytes], None], handler: Handler, mask: Callable[[Any], Any]
    ) -> None:
        self.routes: dict[str, Route] = {}
        self.open_requests: dict[Request, object] = {}
        self._write = write
        self._handler = handler
        self._mask = mask
        self._calls: dict[int, Callable[[Reply], None]] = {}
        self._last_id = 0
        self._closed: HarnessError | None = None

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    def write(self, line: bytes) -> None:
        if not self._closed:
            self._write(line)

    def call(self, method: str, params: Json, on_reply: Callable[[Reply], None]) -> int:
        """Send a request. The reader calls `on_reply` once, before it reads the next line."""
        if self._closed:
            raise copy.copy(self._closed)
        id = self._last_id = self._last_id + 1
        self._write(encode({"jsonrpc": "2.0", "id": id, "method": method, "params": params}))
        self._calls[id] = on_reply
        return id

    def forget(self, id: int) -> None:
        self._calls.pop(id, None)

    def close(self, error: HarnessError) -> None:
        """Fail every open call, and all later ones, with `error`."""
        self._closed = error
        calls, self._calls = self._calls, {}
        for on_reply in calls.values():
            on_reply(copy.copy(error))

    def feed(self, lines: list[bytes]) -> None:
        """Take the lines that one read has finished. Only the first can be longer than a read."""
        routes = self.routes
        loads = decode_long if lines and len(lines[0]) > SHORT_BYTES else orjson.loads
        unwanted = b""
        for line in lines:
            if unwanted and line.startswith(unwanted):
                continue
            try:
                message = loads(line)
            except ValueError:
                message = decode_leniently(line)
            try:
                params = message["params"]
                route, update = routes[params["sessionId"]], params["update"]
                is_update = message["method"] == "session/update" and "id" not in message
            except (KeyError, TypeError):
                is_update = False
            if not is_update:
                unwanted = b""  # An answer can change what a session wants.
                self._dispatch(message, line)
            elif dropped := route(update):
                unwanted = _before_text(line, dropped)

    def _dispatch(self, message: Any, line: bytes) -> None:
        if type(message) is not dict or _RPC_KEYS.isdisjoint(message):
            self._handler.on_stray_line(line)
        elif message.get("method") is None:
            id = message.get("id")
            if isinstance(id, int) and id in self._calls:
                reply = self._reply(message)  # First: if this fails, `close` must find the call.
                self._calls.pop(id)(reply)
        else:
            method, params = str(message["method"]), _object(message.get("params"))
            if "id" in message:
                self._handler.on_request(Request(self, _exact_id(message, line), method, params))
            elif method == "$/cancel_request":
                for request, id in list(self.open_requests.items()):
                    if id == params.get("requestId"):
                        request.cancel()
            else:
                self._handler.on_notification(method, params)

    def _reply(self, message: Json) -> Reply:
        raw = message.get("error")
        if raw is None:
            return _object(message.get("result"))
        error = messages.read({"message": raw} if isinstance(raw, str) else raw, messages.Error)
        kind = AuthRequired if error.code in _AUTH_CODES else AgentError
        return kind(self._mask(error.message), error.code, self._mask(error.data))


def _before_text(line: bytes, text: str) -> bytes:
    """If a chunk's text ends its line, the rest says whose it is, and its like need no decoding.

    The next turn waits for a cancelled one's backlog to be read, and this makes that quick.
    """
    ending = orjson.dumps(text) + b"}}}}"
    return line.removesuffix(ending) if line.endswith(b'"text":' + ending) else b""


def _object(value: object) -> Json:
    return value if type(value) is dict else {}


def _exact_id(message: Json, line: bytes) -> object:
    id = message["id"]
    if id is None or type(id) in (int, str):
        return id
    if type(id) is float:  # It may be a huge integer. Latin-1 is the cheapest way to the digits.
        id = json.loads(line.decode("latin-1"))["id"]
    return orjson.Fragment(json.dumps(id.raw if isinstance(id, Torn) else id))
