"""One request and its response."""

import json
import math

from ..._util.asgi import HungUp, Receive, Scope, Send, draining
from .dialect import Json

MAX_BODY_BYTES = 64 * 1024 * 1024


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope.get("method", "GET")
        self.path: str = scope["path"]
        self.headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        self.receive, self._send = draining(receive, send, math.inf)
        # An offer of a WebSocket is answered as any other request is.
        self._kind = "http" if scope["type"] == "http" else "websocket.http"

    async def body(self) -> bytearray | None:
        """None if it is too large."""
        body = bytearray()
        while (message := await self.receive())["type"] == "http.request":
            body += message["body"]
            if len(body) > MAX_BODY_BYTES:
                return None
            if not message["more_body"]:
                return body
        raise HungUp

    async def start(self, status: int, content_type: bytes) -> None:
        headers = [(b"content-type", content_type)]
        await self._send(
            {"type": f"{self._kind}.response.start", "status": status, "headers": headers}
        )

    async def write(self, data: bytes, *, more: bool = True) -> None:
        await self._send({"type": f"{self._kind}.response.body", "body": data, "more_body": more})

    async def send_json(self, status: int, document: Json) -> None:
        await self.start(status, b"application/json")
        await self.write(json.dumps(document).encode(), more=False)
