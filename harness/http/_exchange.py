"""What every request gets: an id, a line in the log, and errors of one shape."""

import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress

import orjson
import trio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._util.asgi import HungUp, draining

logger = logging.getLogger("harness.http")

ID = "harness.request_id"
CALLER = "harness.caller"

_HUNG_UP = 499  # As nginx logs it.
_LINGER_SECONDS = 1


class StreamAborted(Exception):
    """A turn failed after its text began. Raising is how an ASGI app aborts its connection."""


def json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(value), status, headers, "application/json")


def result(scope: Scope, **given: str) -> dict[str, str | None]:
    return {"content": None, "stopReason": None, "error": None, "requestId": scope[ID], **given}


async def refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    why = str(error.detail).encode(errors="replace").decode()  # It may quote a lone surrogate.
    return json(result(request.scope, error=why), error.status_code, error.headers)


def exchanges(app: ASGIApp) -> ASGIApp:
    """The middleware that runs each HTTP request as an `_Exchange`."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await _Exchange(scope, receive, send).run(app)
        else:
            await app(scope, receive, send)

    return middleware


class _Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope: Scope = {**scope, ID: uuid.uuid4().hex, CALLER: None}
        self.receive, self._send = draining(receive, send, _LINGER_SECONDS)
        self._status: int | None = None

    async def run(self, app: ASGIApp) -> None:
        scope, began, ending = self._scope, trio.current_time(), " cut short"
        try:
            await app(scope, self.receive, self.send)
            ending = ""
        except (ClientDisconnect, HungUp):
            ending = " hung up"
            if self._status is None:  # A host's middleware may insist on a response.
                await Response(status_code=_HUNG_UP)(scope, self.receive, self.send)
        except StreamAborted:
            ending = " aborted"
            # A host's BaseHTTPMiddleware would end the body normally and only then raise. It does
            # not after this message, which it passes on and which no server accepts in mid-body.
            with suppress(Exception):
                await self._send({"type": "http.response.pathsend", "path": ""})
            raise
        except Exception:
            logger.exception("requestId=%s failed", scope[ID])
            if self._status is not None:
                raise
            ending = ""
            response = json(result(scope, error="internal error"), 500)
            await response(scope, self.receive, self.send)
        finally:
            logger.info(
                "requestId=%s caller=%r %s %r %s%s %.3fs",
                *(scope[ID], scope[CALLER], scope["method"], scope["path"]),
                *(self._status or "-", ending, trio.current_time() - began),
            )

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            message["headers"] = [
                *message["headers"],
                (b"x-request-id", self._scope[ID].encode()),
                (b"cache-control", b"no-store"),
                (b"x-content-type-options", b"nosniff"),
            ]
        await self._send(message)
