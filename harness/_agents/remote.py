"""Agents that are not our children: behind a WebSocket, or any transport of whole messages."""

import base64
import re
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TypeGuard
from urllib.parse import quote, unquote, urlsplit

import trio

from .._transport.link import Transport
from .._util import checks
from .._util.aliases import Json
from .._values.errors import AgentUnavailable
from .._values.policy import Policy
from .._values.secrets import in_request
from .._values.settings import Settings
from .base import Adapter, AgentSession, Endpoint, Runtime, refuse_endpoint
from .updates import dig

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_URL_PUNCTUATION = "/?%:@!$&'()*+,;=[]"


class _Remote(Runtime):
    def check(self, settings: Settings) -> None:
        refuse_endpoint(settings)
        for name in ("env", "executable", "agent_config"):
            if getattr(settings, name):
                raise ValueError(f"{name} cannot reach a remote agent: set it where that one runs")

    def needs_own_store(self, settings: Settings) -> bool:
        return False  # Its disk is not ours to divide.

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter | None:
        return None if Policy.of(settings.permissions).allows_everything else _AsksGoose(emit)


class _AsksGoose(Adapter):
    """`goose serve` starts in a mode that never asks, where no policy would hold."""

    _is_goose = False

    def opened(self, result: Json) -> None:
        modes = [dig(mode, "id") for mode in dig(result, "modes", "availableModes") or ()]
        self._is_goose = "approve" in modes and "smart_approve" in modes

    async def set_up(self, session: AgentSession, params: Json) -> None:
        if self._is_goose:
            await session.request("session/set_mode", {"modeId": "approve"})


class WebSocket(_Remote):
    """An agent at a `ws://` or `wss://` URL. It needs the `remote` extra.

    Each connection counts as a process of the pool, and a dropped one is replaced.

    Args:
        url: A user and password in it are sent as Basic authentication.
        headers: Sent with the handshake, such as `{"Authorization": "Bearer ..."}`.
        ssl_context: For a private authority or a client certificate.

    Raises:
        ValueError: The URL or a header is not valid. The message shows neither.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        url = checks.text(url, "url").strip()
        try:
            parts = urlsplit(url)
            self._host = (parts.hostname or "").encode("idna").decode()
            self._port = parts.port or {"ws": 80, "wss": 443}[parts.scheme]
        except (ValueError, KeyError):
            self._host = ""
        if not self._host or parts.scheme not in ("ws", "wss"):
            raise ValueError("url must look like ws://host:port/path or wss://host/path")
        self._secure = parts.scheme == "wss"
        if ssl_context is not None and not (
            self._secure and isinstance(ssl_context, ssl.SSLContext)
        ):
            raise ValueError("ssl_context must be an ssl.SSLContext, and needs a wss:// URL")
        self._ssl_context = ssl_context
        host = f"[{self._host}]" if ":" in self._host else self._host
        self.id = f"{host}:{parts.port}" if parts.port else host
        query = f"?{parts.query}" if parts.query else ""
        self._target = quote((parts.path or "/") + query, safe=_URL_PUNCTUATION)
        self._headers = checks.headers({} if headers is None else headers, "headers")
        if parts.username or parts.password:
            if "authorization" in map(str.lower, self._headers):
                raise ValueError("give credentials in the URL or in Authorization, not in both")
            pair = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        self.secrets = (*in_request(url, self._headers), unquote(parts.password or ""))

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if (settings.tools or settings.mcp_auth) and not _LOOPBACK.fullmatch(self._host):
            raise ValueError(
                f"tools and mcp_auth are served on our loopback, which {self.id} cannot reach"
            )

    def __repr__(self) -> str:
        return f"<WebSocket to {self.id}>"

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Transport]:
        try:
            from .._transport.websocket import open_websocket
        except ImportError:
            raise AgentUnavailable(
                "a WebSocket needs `pip install 'trio-acp-harness[remote]'`"
            ) from None
        if self._secure and not self._ssl_context:
            self._ssl_context = await trio.to_thread.run_sync(ssl.create_default_context)
        async with open_websocket(
            self._host, self._port, self._ssl_context, self.id, self._target, self._headers
        ) as transport:
            yield transport


class OverTransport(_Remote):
    """An agent at the other end of a trio-jsonrpc transport, or of a trio stream of JSON lines.

    Args:
        transport: A function that returns an async context manager, which opens a new transport.
            A transport itself will also do, but serves for one connection only: it cannot be
            replaced when it drops, and you close it.
        id: What `client.runtime_id` reports, and stored session names are kept by.
    """

    def __init__(
        self,
        transport: Transport
        | trio.abc.Stream
        | Callable[[], AbstractAsyncContextManager[Transport | trio.abc.Stream]],
        *,
        id: str = "transport",
    ) -> None:
        if not (callable(transport) or is_transport(transport)):
            raise ValueError(
                "a transport needs async recv() and send(data) methods, "
                f"which {type(transport).__name__} lacks"
            )
        self.id = checks.word(id, "id")
        self._transport = transport
        self._used = False

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Endpoint]:
        if callable(self._transport):
            async with self._transport() as transport:
                yield _fitted(transport)
        elif self._used:
            raise AgentUnavailable(
                "its one transport has been used: give OverTransport a function that opens them"
            )
        else:
            self._used = True
            yield _fitted(self._transport)


def _fitted(transport: Transport | trio.abc.Stream) -> Transport | trio.abc.Stream:
    theirs = sys.modules.get("trio_jsonrpc.transport.ws")
    if theirs and isinstance(transport, theirs.WebSocketTransport):
        from .._transport.websocket import TextFrames

        return TextFrames(transport)
    return transport


def is_transport(value: object) -> TypeGuard[Transport | trio.abc.Stream]:
    return isinstance(value, trio.abc.Stream) or (hasattr(value, "recv") and hasattr(value, "send"))
