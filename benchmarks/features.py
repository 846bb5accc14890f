"""What typed answers, attachments, a WebSocket and tracing cost. Each figure is a median."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from websockets.sync.server import serve

import harness
from harness.otel import OpenTelemetry
from harness.testing import Say, ScriptedAgent, Tool

SECONDS_A_ROW = 1.0
FLOOD = 20_000


@dataclass
class Finding:
    path: str
    line: int
    note: str


@dataclass
class Verdict:
    approve: bool
    findings: list[Finding]


async def median_seconds(job):
    await job()
    times, until = [], time.perf_counter() + SECONDS_A_ROW
    while len(times) < 5 or time.perf_counter() < until:
        start = time.perf_counter()
        await job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


async def turn(label, agent, job=harness.Prompt.call, **settings):
    async with harness.open_client(agent, **settings) as client:
        prompt = client.prompt("Go").session("s")
        seconds = await median_seconds(lambda: job(prompt))
    print(f"| {label} | {seconds * 1000:,.2f} ms |", flush=True)


def verdict(findings):
    finding = {"path": "src/main.py", "line": 7, "note": "This {may} be unset here."}
    return f"```json\n{json.dumps({'approve': False, 'findings': [finding] * findings})}\n```"


async def typed_answers():
    def typed(prompt):
        return prompt.call(output=Verdict)

    await turn("10 findings as plain text", ScriptedAgent(Say(verdict(10))))
    for count in (10, 100, 1000):
        await turn(f"{count:,} findings, typed", ScriptedAgent(Say(verdict(count))), typed)
    for name, piece in [
        ("`{`", "{"),
        ('`{"a":`', '{"a":'),
        ('`{"a":1}`', '{"a":1}'),
        ("different invalid drafts", '{"approve":%d}'),
    ]:
        for size in (100_000, 1_000_000):
            prose = "".join(piece.replace("%d", str(number)) for number in range(size))[:size]
            agent = ScriptedAgent(Say(f"{prose}\n{verdict(10)}"))
            await turn(f"10 findings, typed, after {size // 1000:,} kB of {name}", agent, typed)


async def attachments(agent):
    for name, byte in (("a.png", b"\xff"), ("a.txt", b"x")):
        for size in (10_000, 1_000_000, 10_000_000):

            def attached(prompt, data=byte * size, name=name):
                return prompt.attach(data, name=name).call()

            await turn(f"WebSocket: attach {name} of {size // 1000:,} kB", agent, attached)


async def websocket(url):
    async def flood():
        async with client.prompt("flood").session("s").stream() as events:
            assert len([event async for event in events]) == FLOOD + 1

    await turn("WebSocket: one chunk", url)
    async with harness.open_client(url) as client:
        print(f"| WebSocket: a flood | {FLOOD / await median_seconds(flood):,.0f} events/s |")


async def tracing():
    # The SDK records everything, and exports nothing.
    observer = OpenTelemetry(
        tracer_provider=TracerProvider(), meter_provider=MeterProvider([InMemoryMetricReader()])
    )
    for name, steps in [
        ("One chunk", [Say("Hi")]),
        ("1,000 chunks and 10 tool calls", [Say("Hi", repeat=1000), *[Tool("ls")] * 10]),
    ]:
        await turn(f"{name}, no observer", ScriptedAgent(*steps))
        await turn(f"{name}, OpenTelemetry", ScriptedAgent(*steps), observer=observer)


def agent_on(socket):
    """The least that an agent can do, so that the client's share shows."""
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "Hi"}}
    params = {"sessionId": "s", "update": update}
    chunk = json.dumps({"jsonrpc": "2.0", "method": "session/update", "params": params})
    offers = {"promptCapabilities": {"image": True, "embeddedContext": True}}
    results = {
        "initialize": {"protocolVersion": 1, "agentCapabilities": offers},
        "session/new": {"sessionId": "s"},
        "session/prompt": {"stopReason": "end_turn"},
    }
    for message in map(json.loads, socket):
        if blocks := message["params"].get("prompt"):
            for _ in range(FLOOD if blocks[0]["text"] == "flood" else 1):
                socket.send(chunk)
        result = results[message["method"]]
        socket.send(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}))


@contextlib.contextmanager
def server_in_a_child():
    command = [sys.executable, "-m", __spec__.name, "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            yield f"ws://127.0.0.1:{int(child.stdout.readline())}"
        finally:
            child.kill()


async def main(url):
    print("| A whole turn, on a scripted agent in memory unless stated | Median |\n|---|--:|")
    await typed_answers()
    await tracing()
    await websocket(url)
    await attachments(url)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        with serve(agent_on, "127.0.0.1", 0, max_size=None) as server:
            print(server.socket.getsockname()[1], flush=True)
            server.serve_forever()
    else:
        with server_in_a_child() as url:
            trio.run(main, url)
