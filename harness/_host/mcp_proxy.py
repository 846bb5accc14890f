"""Passes an agent's requests on to an MCP server, adding one principal's credentials to each."""

import functools
import logging
import traceback
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress

import httpx2
import orjson
import trio
from mcp.client.oauth import OAuthError
from mcp.server.transport_security import RequestBodyLimitMiddleware
from mcp.types import INTERNAL_ERROR
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .._util import checks
from .._util.asgi import HungUp, watching_for_hang_up
from .._util.json_values import has_more_values
from .._values.limits import MESSAGE_BYTES, MESSAGE_VALUES
from .._values.secrets import Secrets
from .._values.servers import HttpServer, McpAuth
from .owner import SessionOwner

logger = logging.getLogger("harness")

_METHODS = ("GET", "POST", "DELETE")
# With these and `Mcp-*`, the agent can neither claim an identity nor be handed one.
_HEADERS = {b"accept", b"allow", b"content-type", b"last-event-id", b"retry-after", b"user-agent"}
_CONNECT_SECONDS = 30
_GOODBYE_SECONDS = 1
_SESSION_ID, _VERSION = "mcp-session-id", "mcp-protocol-version"

_tls_context = functools.cache(httpx2.create_ssl_context)  # Reading certificates blocks the loop.


class _Refusal(Exception):
    """Why a request was not passed on, in words that are safe for a log and for the agent."""


class Proxy:
    def __init__(
        self, server: HttpServer, auth: McpAuth, secrets: Secrets, owner: SessionOwner
    ) -> None:
        self._server = server
        self._url = httpx2.URL(server.url)
        self._auth = auth
        self._secrets = secrets
        self._principal = owner.principal
        self._open_sessions: dict[str, httpx2.Headers] = {}  # With what a DELETE of each needs.
        # Its own client, so that cookies and connections are never shared between principals.
        self._client = httpx2.AsyncClient(
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=8),
            verify=_tls_context(),
            follow_redirects=True,
            event_hooks={"response": [_stay_on_origin]},
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # httpx2 logs every URL, and the server's may hold a key.
        logging.getLogger("httpx2").addFilter(self._mask_url)
        try:
            async with self._client:
                yield
                # The route ends before the agent's own DELETE can come, if it sends one at all.
                with trio.move_on_after(_GOODBYE_SECONDS):
                    async with trio.open_nursery() as nursery:
                        for headers in self._open_sessions.values():
                            nursery.start_soon(self._end_session, headers)
        finally:
            logging.getLogger("httpx2").removeFilter(self._mask_url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in _METHODS:
            refusal = Response(status_code=405, headers={"allow": ", ".join(_METHODS)})
            return await refusal(scope, receive, send)
        with suppress(ClientDisconnect, HungUp):
            await RequestBodyLimitMiddleware(self._serve, MESSAGE_BYTES)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await request.body()
        answering = False
        async with watching_for_hang_up(receive):
            try:
                headers = httpx2.Headers(_passed_on(request.headers.raw))
                async with aclosing(await self._ask(request.method, headers, body)) as response:
                    self._note_session(request.method, headers, response)
                    if (status := response.status_code) in (401, 403, 407):
                        # As it stands, it would start the agent's own login, or quote the token.
                        raise _Refusal(f"it refused the credentials with HTTP {status}")
                    answering = True
                    await _relay(response, send)
            except Exception as error:
                message = self._report(error)
                if not answering:  # Otherwise the agent sees the body cut short.
                    await _error_response(body, message)(scope, receive, send)
            else:
                await send({"type": "http.response.body"})

    def _note_session(self, method: str, sent: httpx2.Headers, response: httpx2.Response) -> None:
        if id := sent.get(_SESSION_ID):
            if response.status_code == 404 or (method == "DELETE" and response.is_success):
                self._open_sessions.pop(id, None)
            elif id in self._open_sessions and (version := sent.get(_VERSION)):
                self._open_sessions[id][_VERSION] = version
        elif id := response.headers.get(_SESSION_ID):
            self._open_sessions[id] = httpx2.Headers({_SESSION_ID: id})

    async def _end_session(self, headers: httpx2.Headers) -> None:
        with suppress(Exception):  # A courtesy: the user may have signed out, or the server gone.
            await (await self._ask("DELETE", headers, b"")).aclose()

    async def _ask(self, method: str, given: httpx2.Headers, body: bytes) -> httpx2.Response:
        headers = given.copy()
        headers.update(self._server.headers)
        credentials = await self._auth(self._server, self._principal)
        if isinstance(credentials, Mapping):
            try:
                headers.update(checks.headers(credentials, "mcp_auth()"))
            except ValueError as error:
                raise _Refusal(str(error)) from None
        elif not isinstance(credentials, httpx2.Auth | None):
            kind = f"{type(credentials).__module__}.{type(credentials).__name__}"
            raise _Refusal(f"mcp_auth must return an httpx2.Auth, headers or None, not {kind}")
        outgoing = self._client.build_request(method, self._url, headers=headers, content=body)
        if not isinstance(credentials, httpx2.Auth):
            # With None, a password in the URL would replace the header.
            credentials = httpx2.Auth() if "authorization" in headers else None
        return await self._client.send(outgoing, auth=credentials, stream=True)

    def _report(self, error: Exception) -> str:
        """Log a failure, and return what to tell the agent."""
        why, frames = type(error).__name__, ""
        if isinstance(error, _Refusal | OAuthError | httpx2.ConnectError):
            why = self._secrets(str(error))
        elif not isinstance(error, httpx2.TransportError):
            # Where it was raised, but not its text: that may quote a credential we never saw.
            frames = "\n" + self._secrets("".join(traceback.format_tb(error.__traceback__)))
        name = self._server.name
        logger.warning("MCP server %r failed for %r: %s%s", name, self._principal, why, frames)
        return f"MCP server {name!r} failed: {why}"

    def _mask_url(self, record: logging.LogRecord) -> bool:
        if isinstance(record.args, tuple):
            record.args = tuple(
                f"<MCP server {self._server.name}>"
                if isinstance(each, httpx2.URL) and each.netloc == self._url.netloc
                else each
                for each in record.args
            )
        return True


async def _relay(response: httpx2.Response, send: Send) -> None:
    headers = _passed_on(response.headers.raw)
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    async for chunk in response.aiter_bytes():
        # httpx2's generators unwind only from a read. A write ends when its socket is closed.
        with trio.CancelScope(shield=True):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})


def _passed_on(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = ((name.lower(), value) for name, value in headers)
    return [(name, value) for name, value in lowered if name in _HEADERS or name[:4] == b"mcp-"]


async def _stay_on_origin(response: httpx2.Response) -> None:
    if response.has_redirect_location:
        here = response.url
        there = here.join(response.headers["location"])
        if (here.scheme, here.netloc) != (there.scheme, there.netloc):
            raise _Refusal("it redirects to another origin, where the credentials must not go")


def _error_response(body: bytes, message: str) -> Response:
    """For a JSON-RPC request, its error: that costs the agent one call, and not its connection."""
    try:
        id = orjson.loads(b"" if has_more_values(body, MESSAGE_VALUES) else body)["id"]
    except (ValueError, LookupError, TypeError):
        return Response(message, status_code=502, media_type="text/plain")
    error = {"code": INTERNAL_ERROR, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": id, "error": error})
