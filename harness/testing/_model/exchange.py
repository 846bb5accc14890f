"""One HTTP/1.1 request and its response. A connection carries only one."""

import json
from urllib.parse import unquote

import attrs
import h11
import trio

from .dialect import Json

MAX_BODY_BYTES = 64 * 1024 * 1024


@attrs.frozen
class HttpRequest:
    method: str
    path: str
    headers: dict[str, str] = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)


class Exchange:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)
        self._head_only = False

    async def receive(self) -> HttpRequest | None:
        """Read the request, or return None if the client left without making one.

        Raises:
            h11.RemoteProtocolError: The request is malformed or too large.
        """
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            return None
        self._head_only = head.method == b"HEAD"
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            if len(body) > MAX_BODY_BYTES:
                raise h11.RemoteProtocolError(f"body is over {MAX_BODY_BYTES} bytes", 413)
        path = unquote(head.target.partition(b"?")[0])
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return HttpRequest(head.method.decode(), path, headers, bytes(body))

    async def start(self, status: int, content_type: str) -> None:
        headers = [("content-type", content_type), ("connection", "close")]
        await self._send(h11.Response(status_code=status, headers=headers))

    async def write(self, data: bytes) -> None:
        await self._send(h11.Data(data))

    async def finish(self, data: bytes) -> None:
        # One write: a client may close as soon as it has the data, and that is no hang-up.
        await self._send(h11.Data(b"" if self._head_only else data), h11.EndOfMessage())

    async def send_json(self, status: int, document: Json) -> None:
        await self.start(status, "application/json")
        await self.finish(json.dumps(document).encode())

    async def wait_for_hang_up(self) -> None:
        try:
            while await self._stream.receive_some():
                pass
        except trio.BrokenResourceError:
            pass  # A reset is a hang-up too.

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._stream.receive_some())
        return event

    async def _send(self, *events: h11.Response | h11.Data | h11.EndOfMessage) -> None:
        await self._stream.send_all(b"".join(self._http.send(event) or b"" for event in events))
