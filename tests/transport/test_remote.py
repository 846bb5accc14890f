"""Agents behind a WebSocket or another transport."""

import datetime
import functools
import logging
import math
import socket
import ssl
import sys
import traceback
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import trio
import trio_websocket
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from trio_jsonrpc.transport.memory import MemoryTransport
from trio_jsonrpc.transport.ws import WebSocketTransport

import harness
from harness import OverTransport, WebSocket, open_client
from harness._util.groups import open_service_nursery
from harness._values.limits import MESSAGE_BYTES, MIB
from harness.testing import Ask, Fail, OnCancel, Recall, Say, ScriptedAgent, Sleep

from ..docs import example
from .remote import Relay, bridge, serving, websocket_server


async def test_a_url_with_credentials():
    agent, requests = ScriptedAgent(), []
    async with websocket_server(agent, requests) as port:
        url = f"ws://me:p%40ss@127.0.0.1:{port}/a b/é?key=a%2Fb\n"
        async with open_client(url, agent_workspace="/work") as client:
            assert (await client.prompt("héllo 🙂").call()).content == "héllo 🙂"
            assert client.runtime_id == f"127.0.0.1:{port}"
    [request] = requests
    assert request.path == "/a%20b/%C3%A9?key=a%2Fb"
    assert (b"authorization", b"Basic bWU6cEBzcw==") in request.headers
    assert agent.params("session/new")[0]["cwd"] == "/work"


async def test_a_cancelled_turn_leaks_nothing_and_requests_are_answered():
    agent = ScriptedAgent(Ask("rm", refused=[Say("refused")]))
    agent.on("slow", OnCancel([Say("late", repeat=100)]), Say("a"), Sleep())
    async with websocket_server(agent) as port, open_client(f"ws://127.0.0.1:{port}") as client:
        session = client.prompt().session("s")
        async with session.user("slow").stream() as turn:
            await anext(turn)
        assert (await session.user("next").call()).content == "refused"
    assert agent.starts == 1


@pytest.mark.parametrize("how", ["drop", "freeze"])
async def test_a_lost_link_is_reattached(how, mock_clock):
    agent = ScriptedAgent(Recall()).on("slow", Say("a"), Sleep())
    mock_clock.rate = 1
    async with websocket_server(agent) as port, serving(relay := Relay(port)) as relayed:
        async with open_client(f"ws://127.0.0.1:{relayed}") as client:
            session = client.prompt().session("s")
            await session.user("first").call()
            async with session.user("slow").stream() as turn:
                await anext(turn)
                getattr(relay, how)()
                mock_clock.autojump_threshold = 0 if how == "freeze" else math.inf
                assert isinstance((await anext(turn)).cause, harness.ConnectionLost)
                mock_clock.autojump_threshold = math.inf
            assert (await session.user("again").call()).content.startswith("first")
    assert (relay.connections, len(agent.params("session/prompt"))) == (2, 3)


async def test_the_message_limit_is_ours():
    agent = ScriptedAgent()
    async with websocket_server(agent) as port, open_client(f"ws://127.0.0.1:{port}") as client:
        assert len((await client.prompt("x" * 3 * MIB).call()).content) == 3 * MIB


@pytest.mark.parametrize("character", ["x", "🙂"])
async def test_a_message_past_the_limit(character, monkeypatch):
    async def handler(stream):
        with suppress(trio_websocket.ConnectionClosed):
            async with open_service_nursery() as nursery:
                peer = await (await trio_websocket.wrap_server_stream(nursery, stream)).accept()
                await peer.get_message()
                await peer.send_message(character * (MESSAGE_BYTES // len(character.encode()) + 1))
                await peer.get_message()

    async with serving(handler) as port, open_client(f"ws://127.0.0.1:{port}") as client:
        with pytest.raises(harness.AgentUnavailable, match="64 MiB") as caught:
            await client.prompt("Go").call()
    assert isinstance(caught.value.__cause__, harness.LimitExceeded)


@pytest.fixture
def certificate(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    years = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "both.pem").write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret
    )
    return path


async def test_tls_is_verified_and_headers_are_sent(certificate, monkeypatch):
    tls, requests = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(certificate)
    trusting = ssl.create_default_context(cafile=certificate)
    async with websocket_server(ScriptedAgent(), requests, tls) as port:
        url = f"wss://localhost:{port}/acp"
        for doubted in (url, WebSocket(f"wss://127.0.0.1:{port}", ssl_context=trusting)):
            async with open_client(doubted) as client:
                with pytest.raises(harness.AgentUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
                    await client.prompt("Hi").call()
        async with open_client(WebSocket(url, ssl_context=trusting)) as client:
            assert (await client.prompt("Hi").call()).content == "Hi"

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        names = {"token": "sesame"}
        exec(example("websocket").replace("wss://agents.example.com/acp", url), names)
        assert await names["review"]() == "Review the last commit"
    assert (b"authorization", b"Bearer sesame") in requests[-1].headers


def answering(data):
    async def handler(stream):
        await stream.receive_some()
        await stream.send_all(data)

    return serving(handler)


@asynccontextmanager
async def refusing():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        yield unlistening.getsockname()[1]


def status(code):
    return answering(b"HTTP/1.1 %d No\r\nContent-Length: 14\r\n\r\nheader-hunter2" % code)


@pytest.mark.parametrize(
    ("server", "error", "message"),
    [
        (refusing, harness.AgentUnavailable, "refused"),
        (lambda: status(401), harness.AuthRequired, "HTTP 401"),
        (lambda: status(404), harness.AgentUnavailable, "HTTP 404"),
        (lambda: answering(b""), harness.AgentUnavailable, "handshake"),
        (lambda: answering(b"SSH-2.0\r\n\r\n"), harness.AgentUnavailable, "handshake"),
        (
            lambda: websocket_server(
                ScriptedAgent(Fail("header-hunter2 url-hunter2 query-hunter2"))
            ),
            harness.AgentError,
            r"\*\*\* \*\*\* \*\*\*",
        ),
    ],
)
async def test_a_failure_names_its_cause_and_no_secret(server, error, message, caplog):
    caplog.set_level(logging.DEBUG)
    secret = "hunter2"
    async with server() as port:
        url = f"ws://me:url-{secret}@127.0.0.1:{port}/acp?token=query-{secret}"
        runtime = WebSocket(url, headers={"X-Key": f"header-{secret}"})
        async with open_client(runtime) as client:
            with pytest.raises(error, match=message) as caught:
                await client.prompt("Hi").call()
    assert secret not in "".join(
        [*traceback.format_exception(caught.value), repr(runtime), caplog.text]
    )


@pytest.mark.parametrize(
    ("url", "keywords", "settings", "message"),
    [
        ("https://me:hunter2@host:1", {}, {}, "must look like ws://"),
        ("ws://me:hunter2", {}, {}, "must look like ws://"),
        ("ws://", {}, {}, "must look like ws://"),
        ("ws://host", {"headers": {"A": "hunter2\r\nB: c"}}, {}, "not a valid HTTP header"),
        ("ws://me:hunter2@host", {"headers": {"authorization": "x"}}, {}, "not in both"),
        ("ws://host", {"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, {}, "wss://"),
        ("ws://host", {}, {"env": {"KEY": "hunter2"}}, "env cannot reach"),
        ("ws://host", {}, {"provider": harness.Provider(api_key="hunter2")}, "api_key"),
        ("ws://host", {}, {"mcp_auth": print}, "loopback"),
    ],
)
def test_a_bad_argument(url, keywords, settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        WebSocket(url, **keywords).check(harness.Settings(**settings))
    assert "hunter2" not in str(caught.value)


@asynccontextmanager
async def memory_transport(agent):
    to_agent, requests = trio.open_memory_channel(0)
    answers, from_agent = trio.open_memory_channel(0)

    async def serve():
        with answers:
            await bridge(agent, requests.receive, lambda text: answers.send(text.encode()))

    async with open_service_nursery() as nursery:
        nursery.start_soon(serve)
        yield MemoryTransport(to_agent, from_agent)


async def test_a_factory_of_transports_reattaches(autojump_clock):
    agent = ScriptedAgent(Recall())
    async with open_client(OverTransport(functools.partial(memory_transport, agent))) as client:
        await client.prompt("first").session("s").call()
        agent.kill()
        await trio.sleep(1)
        assert (await client.prompt("again").session("s").call()).content == "first"


async def test_one_transport_serves_once(autojump_clock):
    agent = ScriptedAgent()
    async with memory_transport(agent) as transport, open_client(transport) as client:
        assert (await client.prompt("Hi").call()).content == "Hi"
        agent.kill()
        await trio.sleep(1)
        with pytest.raises(harness.AgentUnavailable, match="a function that opens them"):
            await client.prompt("Hi").call()


async def test_trio_jsonrpcs_websocket_transport_sends_text_frames():
    async with (
        websocket_server(ScriptedAgent()) as port,
        trio_websocket.open_websocket_url(f"ws://127.0.0.1:{port}") as connection,
        open_client(WebSocketTransport(connection)) as client,
    ):
        assert (await client.prompt("Hi").call()).content == "Hi"


async def test_the_official_sdks_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = [sys.executable, "-P", Path(__file__).with_name("sdk_websocket_agent.py")]
        fd, relay = listener.fileno(), Relay(listener.getsockname()[1])
        run = functools.partial(trio.run_process, [*program, str(fd)], pass_fds=[fd])
        async with open_service_nursery() as nursery, serving(relay) as port:
            await nursery.start(run)
            async with open_client(f"ws://127.0.0.1:{port}/acp") as client:
                session = client.prompt().session("s")
                async with session.user("wait").stream() as turn:
                    assert await anext(turn) == harness.Text("wait")
                assert (await session.user("é").call()).content == "wait é"
                assert relay.connections == 1
                async with session.user("wait").stream() as turn:
                    await anext(turn)
                    relay.drop()
                    assert isinstance((await anext(turn)).cause, harness.ConnectionLost)
                assert (await session.user("end").call()).content == "wait é wait end"


async def test_the_commands_in_the_manual(tmp_path):
    names = {"harness": harness, "repo": tmp_path}
    exec(example("commands"), names)
    command = ScriptedAgent().command(tmp_path / "agent")
    assert (await names["list_files"](command)).content == "List the files"
