"""The server: which reply a request gets, and how it is sent."""

import json
import math
import re
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

import trio

from ..._util.asgi import HungUp, Receive, Scope, Send, watching_for_hang_up
from ..._util.groups import open_service_nursery
from ..._util.serving import Server
from .anthropic import Anthropic
from .chat import Chat
from .dialect import INPUT_TOKENS, Dialect, Json, openai_error
from .exchange import MAX_BODY_BYTES, Exchange
from .gemini import Gemini
from .responses import Responses
from .script import ModelRequest, Reply
from .side import side_reply

Step = Reply | Callable[[ModelRequest], Reply]

_DIALECTS: dict[str, Dialect] = {
    "/chat/completions": Chat(),
    "/responses": Responses(),
    "/messages": Anthropic(),
    ":generateContent": Gemini(),
    ":streamGenerateContent": Gemini(),
}
_TOKEN_COUNTS = {
    "/messages/count_tokens": {"input_tokens": INPUT_TOKENS},
    ":countTokens": {"totalTokens": INPUT_TOKENS},
}
_GREETING = Reply("Hello from the scripted model.")
_DONE = Reply("done")


class ScriptedModel:
    """A model server on loopback that answers as it is told to.

    It speaks chat completions, OpenAI Responses, Anthropic messages and Gemini.

    Args:
        default: The reply to a prompt with no trigger in it.
        models: The names it lists. A request may ask for any name.
        api_key: The key a request must carry, or get a 401. None accepts any.

    Attributes:
        requests: The requests of the agent's turns, refused ones included, oldest first.
            One that offers no tools or asks for JSON is taken for the agent's own, such as for
            a title: it gets a fixed answer and is not listed.
    """

    def __init__(
        self,
        *,
        default: Step = _GREETING,
        models: Sequence[str] = ("scripted-a", "scripted-b"),
        api_key: str | None = "scripted-key",
    ) -> None:
        self.default = default
        self.models = tuple(models)
        self.api_key = api_key
        self.requests: list[ModelRequest] = []
        self._rules: dict[str, tuple[Step, ...]] = {}
        self._port: int | None = None

    @property
    def base_url(self) -> str:
        """`http://127.0.0.1:PORT/v1`. Raises RuntimeError outside `serving()`."""
        if self._port is None:
            raise RuntimeError("the model has no address outside `async with model.serving()`")
        return f"http://127.0.0.1:{self._port}/v1"

    def on(self, trigger: str, *replies: Step) -> None:
        """Script the turn of any prompt that contains `trigger`, replacing its earlier script.

        The first reply answers the prompt, and each tool result brings on the next. Past the
        end, the last reply repeats, or "done" follows if it calls a tool. A reply may be a
        function of the request. Of several triggers in a prompt, the one that ends last wins,
        and then the longest.

        Raises:
            ValueError: The trigger is empty, or there is no reply.
            TypeError: A reply is neither a `Reply` nor callable.
        """
        if not trigger or not replies:
            raise ValueError("a rule needs a trigger that is not empty and at least one reply")
        if not all(isinstance(reply, Reply) or callable(reply) for reply in replies):
            raise TypeError("each reply must be a Reply, or a function that returns one")
        self._rules[trigger] = replies

    @asynccontextmanager
    async def serving(self) -> AsyncIterator["ScriptedModel"]:
        """Serve on a free port. Leaving the block, even by cancellation, drops every connection.

        An exception from the block comes out as itself. So does one from a reply function,
        which cancels the block.

        Raises:
            RuntimeError: The model is already serving.
        """

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await self._route(Exchange(scope, receive, send))
            except HungUp:
                pass
            except trio.Cancelled:
                raise
            except BaseException as error:  # Hypercorn would only log it.
                nursery.start_soon(_raise, error)

        if self._port is not None:
            raise RuntimeError("the model is already serving")
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self._port = listeners[0].socket.getsockname()[1]
        # A connection carries one request, and no clock ends it: a test's clock may jump.
        server = Server(
            app, listeners, errorlog=None, keep_alive_max_requests=1, keep_alive_timeout=math.inf
        )
        try:
            async with open_service_nursery() as nursery:
                nursery.start_soon(server.accept, nursery)
                yield self
        finally:
            self._port = None

    async def _route(self, exchange: Exchange) -> None:
        method, path = exchange.method, exchange.path
        if method == "GET" and path.endswith("/models"):
            listed = [{"id": name, "object": "model"} for name in self.models]
            return await exchange.send_json(200, {"object": "list", "data": listed})
        if method == "POST":
            for suffix, count in _TOKEN_COUNTS.items():
                if path.endswith(suffix):
                    return await exchange.send_json(200, count)
            for suffix, dialect in _DIALECTS.items():
                if path.endswith(suffix):
                    return await self._answer(exchange, dialect)
        await exchange.send_json(404, openai_error(404, f"no route for {method} {path}"))

    async def _answer(self, exchange: Exchange, dialect: Dialect) -> None:
        if (data := await exchange.body()) is None:
            message = f"body is over {MAX_BODY_BYTES} bytes"
            return await exchange.send_json(413, dialect.error(413, message))
        try:
            body = json.loads(data)
            request = _parse(exchange, body, dialect)
            side = side_reply(request, dialect.schema(body))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"malformed {dialect.name} request: {type(error).__name__}: {error}"
            return await exchange.send_json(400, dialect.error(400, message))
        if side is None:
            self.requests.append(request)
        if self.api_key is not None and request.api_key != self.api_key:
            reply = Reply("Incorrect API key provided.", status=401)
        else:
            reply = side or self._scripted_reply(request)
        streamed = bool(body.get("stream")) or exchange.path.endswith(":streamGenerateContent")
        try:
            await _send(exchange, dialect, reply, request.model, streamed=streamed)
        except HungUp:
            request.hung_up.set()

    def _scripted_reply(self, request: ModelRequest) -> Reply:
        prompt = request.prompt
        trigger = max(
            (trigger for trigger in self._rules if trigger in prompt),
            key=lambda trigger: (prompt.rindex(trigger) + len(trigger), len(trigger)),
            default=None,
        )
        steps = (self.default,) if trigger is None else self._rules[trigger]
        position = len(request.tool_results)
        step = steps[min(position, len(steps) - 1)]
        reply = step if isinstance(step, Reply) else step(request)
        return _DONE if reply.tool and position >= len(steps) else reply


async def _raise(error: BaseException) -> None:
    raise error


def _parse(http: Exchange, body: Json, dialect: Dialect) -> ModelRequest:
    in_path = re.search(r"/models/(.+):\w+$", http.path)
    return ModelRequest(
        dialect=dialect.name,
        model=in_path[1] if in_path else body["model"],
        messages=tuple(dialect.messages(body)),
        tools=tuple(dialect.tools(body)),
        api_key=_api_key(http.headers),
        headers=http.headers,
        body=body,
    )


def _api_key(headers: Mapping[str, str]) -> str | None:
    bearer = headers.get("authorization", "").partition(" ")[2]
    return headers.get("x-api-key") or headers.get("x-goog-api-key") or bearer or None


async def _send(
    exchange: Exchange, dialect: Dialect, reply: Reply, model: str, *, streamed: bool
) -> None:
    """Send a reply. Raises `HungUp` if the agent hangs up first.

    The last write is not watched: a client may close as soon as it has that, and it is no hang-up.
    """
    serial = uuid.uuid4().hex  # Unique even in a conversation resumed against another server.
    if reply.status != 200:
        message = "".join(reply.chunks) or f"Scripted failure {reply.status}."
        await exchange.send_json(reply.status, dialect.error(reply.status, message))
    elif streamed:
        async with watching_for_hang_up(exchange.receive):
            await exchange.start(200, b"text/event-stream")
            for event in dialect.opening(reply, model, serial):
                await exchange.write(event.encode())
                if event.chunk and reply.pause:
                    await trio.sleep(reply.pause)
            if reply.hang:
                await trio.sleep_forever()
        closing = b"".join(event.encode() for event in dialect.closing(reply, model, serial))
        await exchange.write(closing, more=False)
    else:
        async with watching_for_hang_up(exchange.receive):
            await trio.sleep(math.inf if reply.hang else reply.pause * len(reply.chunks))
        await exchange.send_json(200, dialect.whole(reply, model, serial))
