"""Python tools, called by the `mcp` package's client while a scripted agent holds the turn."""

import contextvars
import dataclasses
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from typing import Annotated, Literal
from urllib.parse import urlsplit

import attrs
import mcp
import psutil
import pydantic
import pytest
import trio

import harness
from harness._util.groups import open_service_nursery
from harness.testing import Answer, Fail, IgnoreCancels, Say, ScriptedAgent, Sleep

from .mcp_peers import call, post, routes

BOTH_ERAS = pytest.mark.parametrize("mode", ["legacy", "auto"])


async def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Both are whole.
    """
    return a + b


async def who() -> str:
    context = harness.current_call()
    return f"{context.session} {context.principal}"


def holding():
    return ScriptedAgent(Say("started"), Sleep())


@asynccontextmanager
async def running(prompt):
    async with prompt.stream() as turn:
        await anext(aiter(turn))
        yield turn


@asynccontextmanager
async def in_a_turn(*tools, **settings):
    agent = holding()
    async with (
        harness.open_client(agent, tools=tools, **settings) as client,
        running(client.prompt("go").session("s")) as turn,
    ):
        yield routes(agent)[0], turn


class Waiter:
    def __init__(self):
        self.started, self.ended = trio.Event(), trio.Event()

    async def wait(self) -> None:
        self.started.set()
        try:
            await trio.sleep_forever()
        finally:
            self.ended.set()


@BOTH_ERAS
async def test_a_function_is_listed_and_called(mode):
    async with in_a_turn(add) as (url, _):
        async with mcp.Client(url, mode=mode) as client:
            [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.description) == ("add", "Add two numbers.\n\nBoth are whole.")
        assert tool.input_schema["required"] == ["a"]
        assert tool.input_schema["properties"]["a"] == {"type": "integer"}
        assert await call(url, "add", mode, a=2, b=3) == "5"
        assert "error: Bad arguments. a: Input should be" in await call(url, "add", mode, a="x")
        assert await call(url, "sum", mode) == "error: There is no tool 'sum'. Use one of: add."


@dataclasses.dataclass
class Query:
    state: Literal["open", "closed"]


@attrs.frozen
class Ticket:
    title: str
    query: Query


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ('a "text"\n', 'a "text"\n'),
        (os.fsdecode(b"caf\xe9"), "caf?"),
        (None, "null"),
        ([], "[]"),
        ([Ticket("é", Query("open"))], '[{"title":"é","query":{"state":"open"}}]'),
        (mcp.types.CallToolResult(content=[mcp.types.TextContent(text="own")]), "own"),
        (object(), "error: The tool failed with PydanticSerializationError."),
    ],
    ids=range(7),
)
async def test_results(value, text):
    async def find(query: Query, text: Annotated[str, pydantic.Field(alias="schema")]) -> object:
        assert (query, text) == (Query("open"), "[1]")
        return value

    async with in_a_turn(find) as (url, _):
        assert await call(url, "find", query={"state": "open"}, schema="[1]") == text


async def test_a_call_knows_its_session_and_runs_in_its_turns_context():
    request = contextvars.ContextVar("request")

    def in_a_thread() -> str:
        return f"{harness.current_call().principal} {request.get()}"

    agent = holding()
    async with harness.open_client(agent, tools=[who, in_a_thread]) as client:
        request.set(1)
        async with running(client.prompt("go").session("s").principal("ann")):
            request.set(2)
            async with running(client.prompt("go").principal("bob")):
                ann, bob = routes(agent)
                assert [await call(url, "who") for url in (ann, bob)] == ["s ann", "None bob"]
                assert [await call(url, "in_a_thread") for url in (ann, bob)] == ["ann 1", "bob 2"]
    with pytest.raises(RuntimeError, match="only inside a tool"):
        harness.current_call()


async def test_an_async_function_under_a_plain_decorator():
    @functools.wraps(add)
    def traced(*arguments, **keywords):
        return add(*arguments, **keywords)

    async with in_a_turn(traced) as (url, _):
        assert await call(url, "add", a=1) == "2"


async def test_only_a_tool_error_reaches_the_model(caplog):
    async def refuses() -> None:
        async with trio.open_nursery():
            raise harness.ToolError("no such ticket")

    async def crashes() -> None:
        raise OSError(f"private, {url}, {'key'}-0123456789")

    async with in_a_turn(refuses, crashes, env={"API_KEY": "key-0123456789"}) as (url, turn):
        assert await call(url, "refuses") == "error: no such ticket"
        assert await call(url, "crashes") == "error: The tool failed with OSError."
        assert turn.outcome is None
    [record] = caplog.records
    assert record.getMessage().endswith(f"private, http://{urlsplit(url).netloc}/***, ***\n")


@BOTH_ERAS
async def test_a_call_is_cancelled_with_its_turn(mode):
    waiter = Waiter()
    async with in_a_turn(waiter.wait) as (url, turn), open_service_nursery() as nursery:

        @nursery.start_soon
        async def cancel():
            await waiter.started.wait()
            turn.cancel()

        assert "error: The call was cancelled" in await call(url, "wait", mode)
        assert waiter.ended.is_set()


@BOTH_ERAS
async def test_a_call_that_the_agent_withdraws_is_cancelled(mode):
    waiter = Waiter()
    async with in_a_turn(waiter.wait, add) as (url, turn), mcp.Client(url, mode=mode) as client:
        async with open_service_nursery() as nursery:
            nursery.start_soon(client.call_tool, "wait")
            await waiter.started.wait()
        await waiter.ended.wait()
        assert turn.outcome is None
        assert (await client.call_tool("add", {"a": 1})).content[0].text == "2"


async def test_a_call_outside_a_turn_is_refused():
    agent = ScriptedAgent(IgnoreCancels(), Say("started"), Sleep())
    async with harness.open_client(agent, tools=[add], cancel_grace=600) as client:
        await client.open_session("s")
        [url] = routes(agent)
        assert "no turn is running" in await call(url, "add", a=1)
        async with running(client.prompt("go").session("s")):
            assert await call(url, "add", a=1) == "2"
        assert "no turn is running" in await call(url, "add", a=1)


async def test_a_blocking_function_holds_up_neither_the_loop_nor_the_end():
    started, go_on, saw_the_cancel = trio.Event(), threading.Event(), trio.Event()
    token = trio.lowlevel.current_trio_token()

    def block() -> None:
        trio.from_thread.run_sync(started.set)
        go_on.wait()
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            token.run_sync_soon(saw_the_cancel.set)

    async with in_a_turn(block, add) as (url, turn), trio.open_nursery() as nursery:
        nursery.start_soon(call, url, "block")
        await started.wait()
        assert await call(url, "add", a=1) == "2"
        turn.cancel()
    go_on.set()
    await saw_the_cancel.wait()


async def test_a_route_ends_with_its_session():
    agent = holding()
    async with harness.open_client(agent, tools=[who]) as client:
        await client.open_session("first")
        await client.sessions.close("first")
        async with running(client.prompt("go").session("second")):
            old, new = routes(agent)
            assert await call(new, "who") == "second None"
            for url in (old, new[:-1], f"{new}/more", new.rpartition("/")[0]):
                assert (await post(url, content=b" " * 2**21)).status_code == 404


async def test_bad_requests_cost_only_themselves(monkeypatch):
    monkeypatch.setattr("harness._host.mcp_tools.MESSAGE_BYTES", 2**16)
    async with in_a_turn(add) as (url, _):
        assert (await post(url, content=b" " * 2**22)).status_code == 413
        assert (await post(url, json="what")).status_code == 400
        for junk in (b"\0\xff\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0" * 99):
            async with await trio.open_tcp_stream("127.0.0.1", urlsplit(url).port) as stream:
                await stream.send_all(junk)
                await stream.receive_some()
        assert await call(url, "add", a=1) == "2"


async def test_a_request_with_too_many_values_is_not_decoded():
    async with in_a_turn(add) as (url, _):
        response = await post(url, json=[{}] * 1_000_000)
        assert (response.status_code, "JSON values" in response.text) == (413, True)


async def test_a_tool_takes_an_attrs_class_written_as_a_string():
    async def title(ticket: Ticket) -> str:
        return ticket.title

    async with in_a_turn(title) as (url, _):
        assert await call(url, "title", ticket='{"title": "a", "query": {"state": "open"}}') == "a"
        bad = await call(url, "title", ticket={"title": "a", "query": {"state": "lost"}})
        assert bad.startswith("error: Bad arguments. ticket.query.state: Input should be 'open'")


async def test_nothing_is_left_though_a_caller_does_not_read(caplog):
    async def flood() -> str:
        return "x" * 2**24

    def open_ports():
        return {each.laddr.port for each in psutil.Process().net_connections()}

    caplog.set_level(logging.DEBUG)
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "flood", "_meta": meta}
    request = mcp.types.JSONRPCRequest(jsonrpc="2.0", id=1, method="tools/call", params=params)
    body = request.model_dump_json()
    with trio.socket.socket() as caller:
        async with in_a_turn(flood) as (url, _):
            parts = urlsplit(url)
            await caller.connect(("127.0.0.1", parts.port))
            await trio.SocketStream(caller).send_all(
                f"POST {parts.path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
                "accept: application/json, text/event-stream\r\n"
                "mcp-protocol-version: 2026-07-28\r\n"
                f"mcp-method: tools/call\r\nmcp-name: flood\r\ncontent-length: {len(body)}\r\n\r\n"
                f"{body}".encode()
            )
            received = b""
            while b"xxxx" not in received:
                received += await caller.recv(999) or pytest.fail(str(received))
            assert parts.port in open_ports()
        assert parts.port not in open_ports()
    assert parts.path not in caplog.text


def test_ctrl_c_in_a_tool_comes_out_as_itself():
    async def interrupt() -> None:
        signal.raise_signal(signal.SIGINT)
        await trio.sleep_forever()

    async def main():
        async with in_a_turn(interrupt) as (url, _), open_service_nursery() as nursery:
            nursery.start_soon(call, url, "interrupt")
            await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)


async def test_a_route_is_masked_in_what_the_agent_says_back():
    agent = ScriptedAgent()
    async with harness.open_client(agent, tools=[add]) as client:
        await client.open_session("s")
        agent.on("go", Fail(f"cannot reach {routes(agent)[0]}"))
        with pytest.raises(harness.AgentError, match=r"cannot reach http://[\d.:]+/\*\*\*$"):
            await client.prompt("go").session("s").call()


async def test_an_agent_without_http_servers_is_refused():
    agent = ScriptedAgent().before("initialize", Answer({"protocolVersion": 1}))
    async with harness.open_client(agent, tools=[add]) as client:
        with pytest.raises(harness.UnsupportedOperation, match="cannot reach the `tools`"):
            await client.prompt("go").call()
    assert agent.params("session/new") == []


def untyped(ticket): ...
def variadic(*tickets: str): ...
def generator():
    yield


def opaque(lock: threading.Event): ...
def unresolved(ticket: "Missing"): ...  # noqa: F821
def with_context(context: mcp.server.mcpserver.Context): ...


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (add, "must be a list of functions"),
        ([add, add], "two tools are named 'add'"),
        ([lambda: 1], "bad tool name '<lambda>'"),
        ([functools.partial(add, b=1)], "bad tool name 'partial'"),
        ([untyped], "'ticket' of tool 'untyped' needs a type annotation"),
        ([variadic], "'tickets' of tool 'variadic' must be one value"),
        ([generator], "'generator' is a generator"),
    ],
)
def test_bad_tools_are_refused_by_the_settings(tools, message):
    with pytest.raises(ValueError, match=message):
        harness.Settings(tools=tools)


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (opaque, "'opaque' have no JSON schema.*threading.Event"),
        (unresolved, "'unresolved' have no JSON schema.*Missing"),
        (with_context, r"use harness\.current_call"),
    ],
)
async def test_a_signature_without_a_schema_is_refused_by_the_client(tool, message):
    with pytest.raises(ValueError, match=message):
        async with harness.open_client(ScriptedAgent(), tools=[tool]):
            pytest.fail("the client opened")


def test_the_name_of_the_tools_server_is_taken():
    with pytest.raises(ValueError, match="'app' is kept for `tools`"):
        harness.Settings(mcp_servers=[harness.StdioServer("app", ["server"])])


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(mcp=None, hypercorn=None, httpx2=None, starlette=None)
import harness, trio
from harness.testing import ScriptedAgent

async def main():
    servers = [harness.HttpServer("docs", "https://docs.example/mcp")]
    async with harness.open_client(ScriptedAgent(), mcp_servers=servers) as client:
        print((await client.prompt("plain servers work").call()).content)
    async with harness.open_client(ScriptedAgent(), tools=[main]):
        pass

trio.run(main)
"""


def test_the_extra_is_named_when_it_is_needed():
    ran = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], capture_output=True, text=True)
    assert ran.stdout == "plain servers work\n"
    assert ran.stderr.endswith("need the mcp extra: pip install 'trio-acp-harness[mcp]'\n")
