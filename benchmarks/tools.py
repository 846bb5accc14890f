"""What a call of a Python tool costs, and what adding a user's credentials to a call costs.

The caller is an HTTP client in the harness's own process, as is the MCP server, so each figure
includes their work. The first row is that server alone, to subtract from the others. Each call
sends the payload and gets it back.
"""

import socket
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import httpx2
import hypercorn.trio
import orjson
import trio
from hypercorn.config import Config
from mcp.server.mcpserver import MCPServer

import harness
from harness.testing import Say, ScriptedAgent, Sleep

PAYLOADS = {"100 B": (100, 300), "100 kB": (10**5, 100), "1 MB": (10**6, 20), "10 MB": (10**7, 5)}
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "benchmark", "version": "1"},
}


async def echo(text: str) -> str:
    return text


def echo_in_a_thread(text: str) -> str:
    return text


async def credentials(server: harness.HttpServer, principal: str | None) -> dict[str, str]:
    return {"Authorization": "Bearer token"}


@asynccontextmanager
async def mcp_server() -> AsyncIterator[str]:
    server = MCPServer("echo", log_level=None)
    server.add_tool(echo, structured_output=False)
    app = server.streamable_http_app(json_response=True, max_request_body_size=2**26)
    config, stop = Config(), trio.Event()
    config.bind, config.errorlog = [f"fd://{socket.create_server(('127.0.0.1', 0)).detach()}"], None
    async with trio.open_nursery() as nursery:
        serve = partial(hypercorn.trio.serve, app, config, shutdown_trigger=stop.wait)
        [origin] = await nursery.start(serve)
        yield f"{origin}/mcp"
        stop.set()


async def medians(url: str, tool: str) -> list[float]:
    headers = {
        "accept": "application/json, text/event-stream",
        "content-type": "application/json",
        "mcp-protocol-version": "2025-11-25",
    }
    async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:

        async def send(method: str, **fields: object) -> httpx2.Response:
            message = orjson.dumps({"jsonrpc": "2.0", "method": method, **fields})
            return (await http.post(url, content=message)).raise_for_status()

        opened = await send("initialize", id=0, params=HELLO)
        http.headers["mcp-session-id"] = opened.headers["mcp-session-id"]
        await send("notifications/initialized")
        results = []
        for size, calls in PAYLOADS.values():
            text, seconds = "x" * size, []
            for id in range(calls):
                params = {"name": tool, "arguments": {"text": text}}
                start = time.perf_counter()
                answer = await send("tools/call", id=f"{size}-{id}", params=params)
                seconds.append(time.perf_counter() - start)
                assert orjson.loads(answer.content)["result"]["content"][0]["text"] == text
            results.append(statistics.median(seconds))
        return results


async def main() -> None:
    agent = ScriptedAgent(Say("started"), Sleep())
    async with (
        mcp_server() as direct,
        harness.open_client(
            agent,
            mcp_servers=[harness.HttpServer("echo", direct)],
            mcp_auth=credentials,
            tools=[echo, echo_in_a_thread],
        ) as client,
        client.prompt("go").stream() as turn,
    ):
        await anext(aiter(turn))
        proxied, tools = (each["url"] for each in agent.params("session/new")[0]["mcpServers"])
        print("| Median of one call, ms |", " | ".join(PAYLOADS), "|")
        print("|---|" + "--:|" * len(PAYLOADS))
        for name, url, tool in [
            ("The `mcp` package's server, called directly", direct, "echo"),
            ("The same through `mcp_auth`", proxied, "echo"),
            ("An async Python tool", tools, "echo"),
            ("A plain Python tool, in a thread", tools, "echo_in_a_thread"),
        ]:
            figures = (f"{1000 * seconds:.1f}" for seconds in await medians(url, tool))
            print(f"| {name} |", " | ".join(figures), "|")


if __name__ == "__main__":
    trio.run(main)
