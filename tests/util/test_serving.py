"""The server under the HTTP endpoint, the MCP loopback and the scripted model."""

import os
import socket
from contextlib import asynccontextmanager

import psutil
import pytest
import trio
import trio.testing

import harness
from harness._util.asgi import HungUp, draining, watching_for_hang_up
from harness._util.forks import keep_socket_from_forks
from harness._util.groups import open_service_nursery
from harness._util.serving import Server
from harness.testing import ScriptedAgent, ScriptedModel

from ..host.mcp_peers import routes
from ..http.support import PATIENCE, open_site, read_until
from ..transport.remote import websocket_server


def post(path, *headers, body=b"hi"):
    lines = [f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


class App:
    """Answers with the path: at once, or for "/wait" when it is told to."""

    def __init__(self):
        self.go_on, self.hung_up = trio.Event(), trio.Event()

    async def __call__(self, scope, receive, send):
        receive, send = draining(receive, send, PATIENCE)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        try:
            if scope["path"] == "/wait":
                async with watching_for_hang_up(receive):
                    await self.go_on.wait()
            await send({"type": "http.response.body", "body": scope["path"].encode()})
        except HungUp:
            self.hung_up.set()


@asynccontextmanager
async def connected(app, **settings):
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    with trio.fail_after(PATIENCE):
        async with open_service_nursery() as nursery:
            nursery.start_soon(Server(app, listeners, **settings).accept)
            async with await trio.testing.open_stream_to_socket_listener(listeners[0]) as stream:
                yield stream


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("extra", [b"", b"\r\n", post("/next"), b"x" * 2**23], ids=len)
@pytest.mark.parametrize("header", ["A: b", "Connection: close", "Upgrade: h2c"])
async def test_a_hang_up_is_seen_whatever_followed_the_request(header, extra, late):
    async with connected(app := App()) as stream:
        await stream.send_all(post("/wait", header) + (b"" if late else extra))
        await read_until(stream, b" 200 ")
        await stream.send_all(extra if late else b"")
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert not app.hung_up.is_set()
        await stream.aclose()
        await app.hung_up.wait()


async def test_requests_sent_ahead_are_answered_in_order():
    async with connected(app := App()) as stream:
        await stream.send_all(post("/wait") + post("/second"))
        await read_until(stream, b" 200 ")
        await stream.send_all(post("/third", "Connection: close"))
        await trio.testing.wait_all_tasks_blocked(0.01)
        app.go_on.set()
        answers = b"".join([data async for data in stream])
    assert answers.index(b"/wait") < answers.index(b"/second") < answers.index(b"/third")


async def test_too_much_sent_ahead_ends_the_connection_after_the_answer():
    async with connected(app := App()) as stream:
        await stream.send_all(post("/wait") + post("/second", body=b"x" * 2**22))
        await trio.testing.wait_all_tasks_blocked(0.05)
        app.go_on.set()
        answers = b"".join([data async for data in stream])
    assert answers.endswith(b"/wait\r\n0\r\n\r\n")


async def test_a_caller_who_sends_all_before_it_reads_gets_an_early_answer():
    async with connected(App(), keep_alive_max_requests=1) as stream:
        await stream.send_all(post("/unread", body=b"x" * 2**24))
        await read_until(stream, b"/unread\r\n0\r\n\r\n")


def in_a_fork(look):
    """What `look` finds in a forked child, given the child's process."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if not (pid := os.fork()):
            ours.close()
            theirs.send(b"!")
            theirs.recv(1)
            os._exit(0)
        try:
            ours.recv(1)
            return look(psutil.Process(pid))
        finally:
            ours.close()
            os.waitpid(pid, 0)


def addresses(process):
    return {(each.laddr.port, each.raddr and each.raddr.port) for each in process.net_connections()}


@asynccontextmanager
async def endpoint():
    async with open_site() as site:
        yield site.url


@asynccontextmanager
async def loopback():
    def tool() -> None: ...

    async with harness.open_client(agent := ScriptedAgent(), tools=[tool]) as client:
        await client.open_session("s")
        yield routes(agent)[0]


@asynccontextmanager
async def model():
    async with ScriptedModel().serving() as serving:
        yield serving.base_url


@pytest.mark.parametrize("server", [endpoint, loopback, model])
async def test_a_fork_has_none_of_a_servers_sockets(server):
    async with server() as url:
        port = int(url.split("/")[2].split(":")[1])
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            await trio.testing.wait_all_tasks_blocked(0.05)
            served = {(port, ()), (port, stream.socket.getsockname()[1])}
            assert not served & in_a_fork(addresses)
            assert served <= addresses(psutil.Process())
            await stream.send_all(post("/none"))
            await read_until(stream, b" 404 ")


async def test_a_fork_has_no_remote_agents_websocket():
    async with websocket_server(ScriptedAgent()) as port:
        async with harness.open_client(f"ws://127.0.0.1:{port}") as client:
            await client.open_session("s")
            assert port in dict(addresses(psutil.Process())).values()
            assert port not in {remote for _, remote in in_a_fork(addresses)}
            assert (await client.prompt("hello").call()).content == "hello"


async def test_a_fork_keeps_the_file_that_has_a_closed_sockets_number(tmp_path):
    with trio.socket.socket() as closed:
        keep_socket_from_forks(closed)
        number = closed.fileno()
    with open(tmp_path / "kept", "w") as file:  # noqa: ASYNC230
        assert file.fileno() == number
        assert file.name in [each.path for each in in_a_fork(psutil.Process.open_files)]
