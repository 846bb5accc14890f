"""Servers on loopback for the tests of remote agents."""

import functools
from contextlib import asynccontextmanager, suppress

import trio
import trio_websocket

from harness._util.groups import open_service_nursery
from harness._util.lines import Lines


async def bridge(agent, receive, send):
    """Put one process of a `ScriptedAgent` behind two functions that carry whole messages."""

    async def forward():
        lines = Lines()
        async for data in stream:
            for line in lines.feed(bytes(data)):
                await send(line.decode())
        nursery.cancel_scope.cancel()

    async with agent.connect(None) as stream, open_service_nursery() as nursery:
        nursery.start_soon(forward)
        while True:
            await stream.send_all(await receive() + b"\n")


@asynccontextmanager
async def serving(handler):
    """Yields the port at which `handler` gets each TCP stream."""
    async with open_service_nursery() as nursery:
        serve = functools.partial(trio.serve_tcp, handler, 0, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        yield listener.socket.getsockname()[1]


def websocket_server(agent, requests=None, tls=None):
    async def handler(stream):
        async def receive():
            return (await socket.get_message()).encode()  # A binary frame fails here.

        stream = (
            trio.SSLStream(stream, tls, server_side=True, https_compatible=True) if tls else stream
        )
        with suppress(trio_websocket.ConnectionClosed):
            async with open_service_nursery() as nursery:
                request = await trio_websocket.wrap_server_stream(nursery, stream, 1, 2**27)
                if requests is not None:
                    requests.append(request)
                socket = await request.accept()
                await bridge(agent, receive, socket.send_message)

    return serving(handler)


class Relay:
    """Stands between a client and a server, so that a test can break the link."""

    def __init__(self, port):
        self.connections = 0
        self._port = port
        self._links = []
        self._frozen = ()

    def drop(self):
        for link in self._links:
            link.cancel()

    def freeze(self):
        """Lose all data of the present links, and leave them open."""
        self._frozen = tuple(self._links)

    async def __call__(self, client):
        async def pump(source, sink):
            with suppress(trio.BrokenResourceError):
                async for data in source:
                    if link not in self._frozen:
                        await sink.send_all(data)
            link.cancel()

        self.connections += 1
        async with await trio.open_tcp_stream("127.0.0.1", self._port) as server:
            async with trio.open_nursery() as nursery:
                self._links.append(link := nursery.cancel_scope)
                nursery.start_soon(pump, client, server)
                nursery.start_soon(pump, server, client)
