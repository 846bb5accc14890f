"""The server: which reply a request gets, and how it is sent."""

import json
import math
import re
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import h11
import trio

from ..._util.groups import open_service_nursery
from .anthropic import Anthropic
from .chat import Chat
from .dialect import INPUT_TOKENS, Dialect, Json, openai_error
from .exchange import Exchange, HttpRequest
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
        if self._port is not None:
            raise RuntimeError("the model is already serving")
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self._port = listener.socket.getsockname()[1]
        try:
            async with open_service_nursery() as nursery:
                nursery.start_soon(self._accept, listener, nursery)
                yield self
        finally:
            self._port = None
            listener.socket.close()  # Not aclose(), whose Cancelled would replace the error.

    async def _accept(self, listener: trio.SocketListener, nursery: trio.Nursery) -> None:
        while True:
            nursery.start_soon(self._serve, await listener.accept())

    async def _serve(self, stream: trio.SocketStream) -> None:
        exchange = Exchange(stream)
        with stream.socket, suppress(trio.BrokenResourceError):
            try:
                http = await exchange.receive()
            except h11.RemoteProtocolError as error:
                status = error.error_status_hint
                await exchange.send_json(status, openai_error(status, str(error)))
            else:
                if http is not None:
                    await self._route(exchange, http)

    async def _route(self, exchange: Exchange, http: HttpRequest) -> None:
        if http.method == "GET" and http.path.endswith("/models"):
            listed = [{"id": name, "object": "model"} for name in self.models]
            return await exchange.send_json(200, {"object": "list", "data": listed})
        if http.method == "POST":
            for suffix, count in _TOKEN_COUNTS.items():
                if http.path.endswith(suffix):
                    return await exchange.send_json(200, count)
            for suffix, dialect in _DIALECTS.items():
                if http.path.endswith(suffix):
                    return await self._answer(exchange, http, dialect)
        await exchange.send_json(404, openai_error(404, f"no route for {http.method} {http.path}"))

    async def _answer(self, exchange: Exchange, http: HttpRequest, dialect: Dialect) -> None:
        try:
            body = json.loads(http.body)
            request = _parse(http, body, dialect)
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
        streamed = bool(body.get("stream")) or http.path.endswith(":streamGenerateContent")
        try:
            await _send(exchange, dialect, reply, request.model, streamed=streamed)
        except trio.BrokenResourceError:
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


def _parse(http: HttpRequest, body: Json, dialect: Dialect) -> ModelRequest:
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
    """Send a reply. Raises trio.BrokenResourceError if the agent hangs up first."""

    async def wait(seconds: float) -> None:
        with trio.move_on_after(seconds):
            await exchange.wait_for_hang_up()
            raise trio.BrokenResourceError

    serial = uuid.uuid4().hex  # Unique even in a conversation resumed against another server.
    if reply.status != 200:
        message = "".join(reply.chunks) or f"Scripted failure {reply.status}."
        await exchange.send_json(reply.status, dialect.error(reply.status, message))
    elif streamed:
        await exchange.start(200, "text/event-stream")
        for event in dialect.opening(reply, model, serial):
            await exchange.write(event.encode())
            if event.chunk and reply.pause:
                await wait(reply.pause)
        if reply.hang:
            await wait(math.inf)
        await exchange.finish(b"".join(e.encode() for e in dialect.closing(reply, model, serial)))
    else:
        await wait(math.inf if reply.hang else reply.pause * len(reply.chunks))
        await exchange.send_json(200, dialect.whole(reply, model, serial))
