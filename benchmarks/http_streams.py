"""The HTTP endpoint under 200 concurrent streams, against bare Starlette routes.

One server process runs `harness.http.serve` with three sides, which take turns:

- endpoint: `create_app` with tokens and its log on, in front of scripted agents that are child
  processes. Each stream has a session of its own, already open. All are one principal's, since an
  agent given as a command has a process for each.
- bare + agent: a Starlette route that runs the same turns through the same client, and writes each
  piece of text as it comes. It checks nothing, and notices no hang-up. The difference from the
  endpoint is the HTTP layer alone.
- bare: a Starlette route that parses the body and makes up the same text at the same pace, in a
  `StreamingResponse` or a `JSONResponse`. It has no agent, so the difference from the endpoint
  also has all the work of the client: reading and decoding the agent's messages.

Cost is the server process's CPU time, so the agents' own is left out. It is the median of the
rounds. In a burst the endpoint joins pieces that have queued up, and the bare routes do not.
Requests come from this process over new loopback connections, and every answer is checked.

First text is from connecting to the first event. A hang-up is timed from closing the socket to the
cancel being written to the agent, and to the agent's answer, while the other streams are running.
"""

import argparse
import functools
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import h11
import trio
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount, Route

import harness
from harness.http import Tokens, create_app, serve
from harness.testing import Say, ScriptedAgent

STREAMS = 200
SIDES = {"endpoint": "/api/acp", "bare + agent": "/agent", "bare": "/bare"}
ANSWERS = {
    "one piece": Say("Hello there"),
    "20 pieces, 100 ms apart": Say("a few words ", 20, 0.1),
    "a burst of 200 pieces": Say("a few words ", 200),
    "8 MB, ASCII": Say(("x" * 79 + "\n") * 100, 1000),
    "8 MB, not ASCII": Say(("é漢😀" * 11 + "\n") * 80, 1000),
}
ENDLESS = Say("a few words ", math.inf, 0.1)


class Load(NamedTuple):
    answer: str
    route: str
    callers: int


LOADS = [
    *(Load(answer, "stream", STREAMS) for answer in list(ANSWERS)[:3]),
    *(Load(answer, route, 1) for answer in list(ANSWERS)[3:] for route in ("stream", "prompt")),
]


def event(text):
    return "data: " + text.replace("\n", "\ndata: ") + "\n\n"


async def bare(request):
    say = ANSWERS[(await request.json())["prompt"]]

    async def events():
        for _ in range(say.repeat):
            yield event(say.text)
            if say.pause:
                await trio.sleep(say.pause)

    if request.path_params["route"] == "prompt":
        return JSONResponse({"content": say.text * say.repeat})
    return StreamingResponse(events(), media_type="text/event-stream")


async def bare_with_agent(client, request):
    body = await request.json()
    prompt = client.prompt(body["prompt"]).session(body["session"])

    async def respond(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        async with prompt.stream() as turn:
            async for text in turn.content():
                data = event(text).encode()
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})

    if request.path_params["route"] == "prompt":
        return JSONResponse({"content": (await prompt.call()).content})
    return respond


async def run_server(folder):
    cancels = {}

    class Stopwatch(harness.TurnObserver):
        def __init__(self, info):
            self.session = info.session

        def released(self, latency):
            if latency is not None:
                cancels[self.session] = (time.monotonic() - latency, time.monotonic())

    async def report(request):
        return JSONResponse({"cpu": time.process_time(), "cancels": cancels})

    agent = ScriptedAgent().on("endless", ENDLESS)
    for name, say in ANSWERS.items():
        agent.on(name, say)
    logging.basicConfig(filename=os.path.join(folder, "log"), level=logging.INFO)
    tokens = Tokens({"user": "token"})
    pool = harness.Pool(sessions_per_process=STREAMS)
    open_client = functools.partial(harness.open_client, agent.command(folder), pool=pool)
    # An observer has a cost, so hang-ups are timed on a second client.
    async with open_client() as client, open_client(observer=Stopwatch) as watched:
        routes = [
            Mount("/api/acp", create_app(client, authenticate=tokens, path="")),
            Route("/agent/{route}", functools.partial(bare_with_agent, client), methods=["POST"]),
            Route("/bare/{route}", bare, methods=["POST"]),
            Mount("/watched", create_app(watched, authenticate=tokens, path="")),
            Route("/report", report, methods=["POST"]),
        ]
        until = functools.partial(trio.to_thread.run_sync, sys.stdin.read)
        async with trio.open_nursery() as nursery:
            run = functools.partial(serve, Starlette(routes=routes), port=0, until=until)
            print((await nursery.start(run)).rpartition(":")[2], flush=True)


async def begin(port, path, prompt="", caller=0):
    body = json.dumps({"prompt": prompt, "session": f"s{caller}"})
    stream = trio.SocketStream(trio.socket.socket())
    await stream.socket.connect(("127.0.0.1", port))
    await stream.send_all(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer token\r\n"
        "Connection: close\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return stream


class Reply(NamedTuple):
    first_text: float
    pieces: list[bytes]

    def body(self):
        """Parsed afterwards, so that it takes no time from the other streams."""
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="GET", target="/", headers=[("Host", "localhost")]))
        parser.receive_data(b"".join(self.pieces))
        assert parser.next_event().status_code == 200, self.pieces[:2]
        return b"".join(part.data for part in iter(parser.next_event, h11.EndOfMessage())).decode()


async def fetch(*arguments):
    began, first_text, pieces = time.monotonic(), math.inf, []
    async with await begin(*arguments) as stream:
        async for data in stream:
            pieces.append(data)
            if first_text == math.inf and b"data: " in data:
                first_text = time.monotonic() - began
            if data.endswith(b"0\r\n\r\n"):  # The last chunk.
                break
    return Reply(first_text, pieces)


async def fetch_report(port):
    return json.loads((await fetch(port, "/report")).body())


async def run_load(port, prefix, load):
    """CPU seconds, wall seconds, and each caller's time to the first text."""
    replies = []

    async def call(caller):
        replies.append(await fetch(port, f"{prefix}/{load.route}", load.answer, caller))

    before, began = await fetch_report(port), time.monotonic()
    async with trio.open_nursery() as nursery:
        for caller in range(load.callers):
            nursery.start_soon(call, caller)
    wall = time.monotonic() - began
    cpu = (await fetch_report(port))["cpu"] - before["cpu"]
    say = ANSWERS[load.answer]
    for reply in replies:
        if load.route == "prompt":
            text = json.loads(reply.body())["content"]
        else:
            text = reply.body().replace("\n\n", "").replace("data: ", "")
        assert text == say.text * say.repeat
    return cpu, wall, [reply.first_text for reply in replies]


async def hang_ups(port, gap):
    """Each caller's time to the cancel, and to the agent's answer."""
    streams, closed_at = {}, {}

    async def listen(caller):
        streams[f"s{caller}"] = stream = await begin(port, "/watched/stream", "endless", caller)
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")

    async with trio.open_nursery() as nursery:
        for caller in range(STREAMS):
            nursery.start_soon(listen, caller)
    await trio.sleep(0.5)
    for name, stream in streams.items():
        closed_at[name] = time.monotonic()
        stream.socket.close()
        await trio.sleep(gap)
    with trio.fail_after(30):
        while True:
            await trio.sleep(0.5)
            cancels = (await fetch_report(port))["cancels"]
            if all(cancels.get(name, (0, 0))[1] > at for name, at in closed_at.items()):
                return [[end - at for end in cancels[name]] for name, at in closed_at.items()]


def latency_row(what, seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"| {what} | {cuts[49] * 1000:.1f} | {cuts[98] * 1000:.1f} |"


async def measure(port, rounds):
    for prefix in SIDES.values():
        await run_load(port, prefix, LOADS[0])  # Opens the sessions.
    latencies = []
    print(f"| CPU ms (wall ms) | {' | '.join(SIDES)} | CPU over bare + agent | CPU over bare |")
    print("|---" * 6 + "|")
    for load in LOADS:
        runs = {side: [] for side in SIDES}
        for _ in range(rounds):
            for side, prefix in SIDES.items():
                runs[side].append(await run_load(port, prefix, load))
        cpu, wall = (
            [statistics.median(r[i] for r in runs[side]) for side in SIDES] for i in (0, 1)
        )
        cells = [f"{c * 1000:.0f} ({w * 1000:.0f})" for c, w in zip(cpu, wall, strict=True)]
        cells += [f"{cpu[0] / other:.2f}" for other in cpu[1:]]
        print(f"| {load.callers} on /{load.route}: {load.answer} | {' | '.join(cells)} |")
        if load is LOADS[1]:
            for side in SIDES:
                firsts = [first for *_, each in runs[side] for first in each]
                latencies.append(latency_row(f"First text, all starting at once: {side}", firsts))
    for how, gap in [("10 ms apart", 0.01), ("all at once", 0)]:
        times = [pair for _ in range(rounds) for pair in await hang_ups(port, gap)]
        for index, end in enumerate(["the cancel", "the agent's answer"]):
            latencies.append(latency_row(f"Hang-up to {end}, {how}", [t[index] for t in times]))
    print(f"\n| {STREAMS} streams | p50 ms | p99 ms |\n|---|---|---|", *latencies, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--server", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.server:
        return trio.run(run_server, args.server)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.http_streams", "--server", folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            trio.run(measure, int(server.stdout.readline()), args.rounds)


if __name__ == "__main__":
    main()
