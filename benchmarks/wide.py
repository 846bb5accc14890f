"""Large inputs through every interface that takes them, at one size and at ten times that.

A cell is the median time of three runs at each size, in ms. Anything linear grows at most tenfold.
The command line's times are of the whole process. The tool calls are those of real OpenCode,
recorded as the benchmark starts, and repeated with fresh ids.
"""

import contextlib
import json
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import trio
from websockets.sync.server import serve

import harness
import harness.blocking
from harness.testing import Reply, ScriptedModel, ToolUse, record, scratch_settings
from tests import installs

from .sides import AGENT

COMMAND = str(Path(sys.executable).with_name("acp-harness"))
POOL = harness.Pool(sessions_per_process=2500)


async def record_tool_calls(folder):
    install = installs.AGENTS["opencode-1"]
    installs.install(install)
    source = Path(harness.__file__).parent.joinpath("_api/client.py").read_text()
    path = str(folder / "client.py")
    uses = [
        ToolUse("write", {"filePath": path, "content": source}),
        ToolUse("read", {"filePath": path}),
        ToolUse("edit", {"filePath": path, "oldString": "class Client:", "newString": "class C:"}),
        ToolUse("bash", {"command": "ls -l /usr/lib", "description": "List"}),
    ]
    model = ScriptedModel()
    model.on("work", *(Reply("Next, ", tool=use) for use in uses))
    async with model.serving():
        settings = scratch_settings(model, folder / "home")
        settings |= {"executable": install.executable, "permissions": "allow-all"}
        with record("opencode", folder / "recording") as agent:
            async with harness.open_client(agent, workspace=folder, **settings) as client:
                await client.prompt("work").call()
    _, *lines = (folder / "recording").read_text().split("\n")[:-1]
    messages = [json.loads(line).get("agent", {}) for line in lines]
    return [each["params"]["update"] for each in messages if each.get("method") == "session/update"]


def tool_calls(recorded, count):
    for number in range(count // 4):
        for update in recorded:
            ids = {key: f"{update[key]}.{number}" for key in update.keys() & {"toolCallId"}}
            yield update | ids


def diffs(kilobytes):
    text = "    total += compute(item)  # a line of code\n" * (kilobytes * 1000 // 90)
    for number in range(10):
        diff = {"type": "diff", "path": f"/{number}.py", "oldText": text, "newText": text + "\n"}
        call = {"toolCallId": str(number), "title": "Edit", "kind": "edit", "content": [diff]}
        yield {"sessionUpdate": "tool_call", "status": "completed", **call}


def world_text(count):
    for number in range(count):
        text = ["Привет, мир. ", "你好，世界。", "مرحبا 👩‍💻 ", "Grüße\n"][number % 4]  # noqa: RUF001
        yield {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}


def timed(job):
    times = []
    for _ in range(3):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


class Trio:
    def __init__(self, agent):
        self.agent = agent

    def _timed(self, job, stored=0):
        async def once():
            async with harness.open_client(self.agent(stored), pool=POOL) as client:
                await client.open_session("s")
                began = time.perf_counter()
                await job(client)
                return time.perf_counter() - began

        return statistics.median(trio.run(once) for _ in range(3))

    def turn(self, text):
        async def job(client):
            async with client.prompt(text).session("s").stream() as turn:
                async for _ in turn:
                    pass
            assert isinstance(turn.outcome, harness.Completed), turn.outcome

        return self._timed(job)

    def replay(self, count):
        async def job(client):
            assert len(await client.sessions.load("loaded", str(count))) == count

        return self._timed(job)

    def stored(self, count):
        async def job(client):
            assert len(await client.sessions.list()) == count

        return self._timed(job, count)

    def sessions(self, count):
        async def job(client):
            async with trio.open_nursery() as nursery:
                for number in range(count):
                    nursery.start_soon(client.prompt("when").session(f"n{number}").call)

        return self._timed(job)


class Blocking:
    def _timed(self, job, stored=0):
        with harness.blocking.open_client([*AGENT, str(stored)], pool=POOL) as client:
            client.open_session("s")
            return timed(lambda: job(client))

    def turn(self, text):
        def job(client):
            with client.prompt(text).session("s").stream() as turn:
                *_, end = turn
            assert isinstance(end, harness.Completed), end

        return self._timed(job)

    def replay(self, count):
        return self._timed(lambda client: client.sessions.load("loaded", str(count)))

    def stored(self, count):
        return self._timed(lambda client: client.sessions.list(), count)

    def sessions(self, count):
        def job(client):
            names = [f"{time.monotonic_ns()}-{number}" for number in range(count)]
            for future in [client.prompt("when").session(name).submit() for name in names]:
                future.result()

        return self._timed(job)


class CommandLine:
    def _timed(self, *arguments, stored=0):
        with tempfile.TemporaryDirectory() as state:
            agent = ["--command", shlex.join([*AGENT, str(stored)]), "--state-dir", state]
            argv = [COMMAND, *arguments, *agent]
            return timed(lambda: subprocess.run(argv, stdout=subprocess.DEVNULL, check=True))

    def turn(self, text):
        return self._timed("run", "--format", "json", text)

    def stored(self, count):
        return self._timed("sessions", "list", "--all", stored=count)


class Http:
    def __init__(self, client):
        self.client = client

    def turn(self, text):
        body = {"prompt": text, "session": "s"}
        return timed(lambda: self.client.post("/stream", json=body).raise_for_status())


@contextlib.contextmanager
def child(*argv):
    """Runs a server on a free port, which is its last argument's end."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*argv, f"127.0.0.1:{port}"], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


def relay(connection):
    """Puts the agent behind a WebSocket, with the path as its argument."""
    argv = [*AGENT, connection.request.path[1:]]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        lines = agent.stdout
        threading.Thread(target=lambda: [connection.send(x, text=True) for x in lines]).start()
        for message in connection:
            agent.stdin.write(message.encode() + b"\n")
            agent.stdin.flush()


def main(folder, http, websocket):
    recorded = trio.run(record_tool_calls, folder)

    def file_of(updates):
        path = folder / f"{time.monotonic_ns()}.jsonl"
        lines = (json.dumps(update, ensure_ascii=False) + "\n" for update in updates)
        path.write_text("".join(lines))
        return f"file {path}"

    interfaces = {
        "trio": Trio(lambda stored: [*AGENT, str(stored)]),
        "Blocking": Blocking(),
        "Command line": CommandLine(),
        "HTTP": Http(http),
        "WebSocket": Trio(lambda stored: f"ws://{websocket}/{stored}"),
    }
    rows = [
        ("real tool calls", 200, "turn", lambda size: file_of(tool_calls(recorded, size))),
        ("kB in each of ten diffs", 200, "turn", lambda size: file_of(diffs(size))),
        ("non-ASCII chunks", 10_000, "turn", lambda size: file_of(world_text(size))),
        ("replayed messages", 1000, "replay", int),
        ("stored sessions listed", 1000, "stored", int),
        ("new sessions at once, a turn each", 100, "sessions", int),
    ]
    print(f"| ms | {' | '.join(interfaces)} |\n|---{'|--:' * len(interfaces)}|")
    for label, size, method, make in rows:
        inputs = [make(size), make(10 * size)]
        jobs = [getattr(interface, method, None) for interface in interfaces.values()]
        cells = [" / ".join(f"{job(x) * 1000:,.0f}" for x in inputs) if job else "" for job in jobs]
        print(f"| {size:,} / {10 * size:,} {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        with serve(relay, "127.0.0.1", int(sys.argv[1].rpartition(":")[2])) as server:
            server.serve_forever()
    options = ["--command", shlex.join(AGENT), "--allow-unauthenticated", "--bind"]
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,  # In the workspace, for the agent to read.
        child(COMMAND, "serve", *options) as http,
        child(sys.executable, "-m", __spec__.name) as websocket,
        httpx.Client(base_url=f"http://{http}/api/acp", timeout=60, trust_env=False) as client,
    ):
        main(Path(folder).resolve(), client, websocket)
