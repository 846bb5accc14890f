"""The five routes."""

from collections.abc import Sequence

import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .. import (
    AtCapacity,
    Client,
    HarnessError,
    Options,
    Prompt,
    SessionBusy,
    SessionLost,
    StoredSession,
    TurnTimeout,
    UnsupportedOperation,
    UnsupportedOption,
)
from .._util import checks
from .._util.aliases import Duration
from .._util.asgi import watching_for_hang_up
from . import _exchange as exchange
from ._bodies import read_ask, session_name
from ._callers import Authenticate, refuse_other_sites, unauthorized
from ._exchange import StreamAborted, json, logger, result
from ._settings import EndpointSettings
from ._streams import EventStream

_RETRY_SOON = {"Retry-After": "1"}
_TITLES_SECONDS = 5


def create_app(
    client: Client,
    *,
    authenticate: Authenticate | None = None,
    path: str = "/api/acp",
    allow_unauthenticated: bool = False,
    allow_request_overrides: bool = False,
    allowed_hosts: Sequence[str] = (),
    max_prompt_chars: int = 32_000,
    max_timeout: Duration = 600,
    keep_alive: Duration = 15,
) -> Starlette:
    """An ASGI app that offers a client's agent. Serve or mount it while the client is open.

    Cancelling a request, or hanging up on it, cancels its turn.

    Args:
        client: Runs the turns. Callers cannot reach the sessions that you open with it.
        authenticate: Tells who is calling: `Tokens`, `Jwt`, `host_user` or your own function.
        path: What comes before each route.
        allow_unauthenticated: Let in callers with no credentials. They share their sessions.
        allow_request_overrides: Let a request choose its model, provider and mode.
        allowed_hosts: The names, besides loopback's, that callers with no credentials may use.
        max_prompt_chars: The longest prompt.
        max_timeout: The longest turn.
        keep_alive: How long a stream may be quiet before it gets a comment.

    Raises:
        ValueError: A setting is not valid, or nobody could be let in.
    """
    settings = EndpointSettings(
        path=path,
        allow_unauthenticated=allow_unauthenticated,
        allow_request_overrides=allow_request_overrides,
        allowed_hosts=allowed_hosts,
        max_prompt_chars=max_prompt_chars,
        max_timeout=max_timeout,
        keep_alive=keep_alive,
    )
    if authenticate is None and not allow_unauthenticated:
        raise ValueError("nobody could call: give authenticate, or set allow_unauthenticated")
    if authenticate is not None and not callable(authenticate):
        raise ValueError("authenticate must be an async function, a Tokens or a Jwt")
    endpoint, at = _Endpoint(client.scoped("http"), authenticate, settings), settings.path
    app = Starlette(
        routes=[
            Route(f"{at}/prompt", endpoint.prompt, methods=["POST"]),
            Route(f"{at}/stream", endpoint.stream, methods=["POST"]),
            Route(f"{at}/sessions", endpoint.sessions),
            Route(f"{at}/sessions/{{name:path}}", endpoint.close, methods=["DELETE"]),
            Route(f"{at}/health", endpoint.health),
        ],
        middleware=[Middleware(exchange.exchanges)],
        exception_handlers={HTTPException: exchange.refusal},
    )
    app.router.redirect_slashes = False
    return app


class _Endpoint:
    def __init__(
        self, client: Client, authenticate: Authenticate | None, settings: EndpointSettings
    ) -> None:
        self._client = client
        self._authenticate = authenticate
        self._settings = settings
        self._timeout = min(client.settings.timeout, settings.max_timeout)

    async def prompt(self, request: Request) -> Response:
        prompt, asked = await self._turn(request)
        try:
            async with watching_for_hang_up(request.receive):
                response = await prompt.call()
        except (HarnessError, trio.ClosedResourceError) as error:
            raise _failure(request.scope, error, asked) from None
        reason = str(response.completion.reason)
        return json(result(request.scope, content=response.content, stopReason=reason))

    async def stream(self, request: Request) -> Response:
        # In HTTP/1.0 an abort looks like a normal end. In HTTP/2 Hypercorn would leave it hanging.
        if request.scope["http_version"] != "1.1":
            raise HTTPException(505, "a stream needs HTTP/1.1, so that it can be aborted")
        return _StreamedTurn(*await self._turn(request), self._settings.keep_alive)

    async def sessions(self, request: Request) -> Response:
        caller = await self._caller(request)
        opened = self._client.sessions.opened(principal=caller)
        stored = await self._stored(request.scope, caller) if opened else {}
        rows = [(each.name, stored.get(each.id) or StoredSession(each.id)) for each in opened]
        return json(
            [
                {"name": name, "sessionId": it.id, "title": it.title, "updatedAt": it.updated_at}
                for name, it in rows
            ]
        )

    async def close(self, request: Request) -> Response:
        caller = await self._caller(request)
        name = session_name(request.path_params["name"])
        await self._client.sessions.close(name, principal=caller)
        return Response(status_code=204)

    async def health(self, request: Request) -> Response:
        if self._authenticate is None:
            refuse_other_sites(request, self._settings.allowed_hosts)
        healthy = self._client.is_alive()
        report = {"healthy": healthy, "runtime": self._client.runtime_id}
        return json(report) if healthy else json(report, 503, _RETRY_SOON)

    async def _caller(self, request: Request) -> str | None:
        if self._authenticate is not None:
            if (name := await self._authenticate(request)) is not None:
                request.scope[exchange.CALLER] = checks.word(name, "what authenticate returns")
                return name
            # Someone who mistypes a token must not find themselves in the shared sessions.
            if "authorization" in request.headers:
                raise unauthorized("the credentials in Authorization are not valid")
        if not self._settings.allow_unauthenticated:
            raise unauthorized("this request needs credentials")
        refuse_other_sites(request, self._settings.allowed_hosts)
        return None

    async def _turn(self, request: Request) -> tuple[Prompt, Options]:
        caller = await self._caller(request)
        text, session, options = await read_ask(request, self._settings)
        prompt = self._client.prompt(text).principal(caller).wait_if_busy(0)
        prompt = prompt.options(options, timeout=options.timeout or self._timeout)
        return prompt.session(session) if session else prompt, options

    async def _stored(self, scope: Scope, caller: str | None) -> dict[str, StoredSession]:
        """The list of open sessions is worth having even if the agent cannot add to it."""
        with trio.move_on_after(_TITLES_SECONDS):
            try:
                return {
                    each.id: each for each in await self._client.sessions.list(principal=caller)
                }
            except UnsupportedOperation:
                pass
            except (HarnessError, trio.ClosedResourceError) as error:
                _log(scope, error)
        return {}


class _StreamedTurn(Response):
    """Runs the turn in the request's own task, where a generator's scopes would be unsafe."""

    def __init__(self, prompt: Prompt, asked: Options, keep_alive: float) -> None:
        self._prompt = prompt
        self._asked = asked
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = None
        try:
            async with self._prompt.stream() as turn:
                events = EventStream(turn, self._keep_alive)
                await events.run(receive, send)
        except (HarnessError, trio.ClosedResourceError) as error:
            failure = _failure(scope, error, self._asked)
            if events and events.started:
                raise StreamAborted(f"requestId={scope[exchange.ID]}: {failure.detail}") from None
            raise failure from None


def _failure(scope: Scope, error: Exception, asked: Options) -> HTTPException:
    """The agent's words go to the log alone: they can name paths and other people's data."""
    _log(scope, error)
    match error:
        case SessionBusy():
            return HTTPException(409, "the session is still running an earlier turn")
        case AtCapacity():
            return HTTPException(503, "the agent cannot take another session now", _RETRY_SOON)
        case trio.ClosedResourceError():
            return HTTPException(503, "the server is stopping", _RETRY_SOON)
        case UnsupportedOption(option=option) if getattr(asked, option, None):
            return HTTPException(400, f"the agent does not offer that {option}")
        case TurnTimeout():
            return HTTPException(502, "the turn timed out")
        case SessionLost():
            return HTTPException(502, "the conversation is lost: the next turn starts a new one")
    return HTTPException(502, "the turn failed")


def _log(scope: Scope, error: Exception) -> None:
    logger.warning("requestId=%s %s: %r", scope[exchange.ID], type(error).__name__, str(error))
