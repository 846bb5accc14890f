"""Each pinned agent on a model that answers at once: what a cancel costs, and what we add.

The raw driver is a blocking loop with no library. It starts the agent with the same command and
opens its session with the same parameters. The two take turns, and each figure is a median in ms,
give or take half the interquartile range.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import trio

import harness
from harness._agents import runtime_for
from harness.testing import Reply, ScriptedModel, scratch_settings
from tests.installs import AGENTS

COLUMNS = {
    "cancel": "Cancel to next turn's text",
    "warm": "Prompt to text",
    "raw warm": "… raw",
    "cold": "Start to text",
    "raw cold": "… raw",
}


class RawDriver:
    def __init__(self, command):
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        self.process = subprocess.Popen(
            command.argv, env=command.env, cwd=command.cwd, stderr=subprocess.DEVNULL, **pipes
        )
        self.ids = itertools.count(1)

    def call(self, method, params):
        """Returns the result, and the time of the first text."""
        id, first_text = next(self.ids), None
        request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        for line in self.process.stdout:
            message = json.loads(line)
            if message.get("id") == id and "method" not in message:
                return message["result"], first_text
            if not first_text and b'"agent_message_chunk"' in line:
                first_text = time.perf_counter()
        raise EOFError("the agent exited")

    def open(self, params):
        offered = {"session": {"notices": {}}}  # Or Codex's first text would be a warning.
        self.call("initialize", {"protocolVersion": 1, "clientCapabilities": offered})
        self.session = self.call("session/new", params)[0]["sessionId"]

    def first_text(self):
        prompt = [{"type": "text", "text": "Hello."}]
        return self.call("session/prompt", {"sessionId": self.session, "prompt": prompt})[1]

    def close(self):
        root = psutil.Process(self.process.pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.communicate()


async def first_text(client):
    async with client.prompt("Hello.").session("main").stream() as turn:
        return [time.perf_counter() async for _ in turn.content()][0]  # noqa: RUF015


async def one_round(runtime, settings, turns, raw_first):
    times = defaultdict(list)
    params = runtime.session_params(settings, {"cwd": str(settings.workspace), "mcpServers": []})
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(harness.open_client(runtime, settings))
        command = await stack.enter_async_context(runtime.connect(settings))
        raw = None

        def raw_turn():
            nonlocal raw
            start, name = time.perf_counter(), "raw warm" if raw else "raw cold"
            if not raw:
                raw = stack.enter_context(contextlib.closing(RawDriver(command)))
                raw.open(params)
            times[name].append(raw.first_text() - start)

        async def our_turn():
            start, name = time.perf_counter(), "warm" if times["cold"] else "cold"
            times[name].append(await first_text(client) - start)

        sides = [our_turn, lambda: trio.to_thread.run_sync(raw_turn)]
        for number in range(turns + 1):
            for side in reversed(sides) if raw_first else sides:
                await side()
                await trio.sleep(0.1 if number else 1)  # For what an agent does after a turn.
        for _ in range(turns):
            async with client.prompt("Hang.").session("main").stream() as turn:
                await anext(aiter(turn.content()))
                start = time.perf_counter()
            times["cancel"].append(await first_text(client) - start)
    return times


async def measure(install, folder, rounds, turns):
    times = defaultdict(list)
    async with ScriptedModel().serving() as model:
        model.on("Hang.", Reply("Half an ans", hang=True))
        model.on("Hello.", Reply("Hello."))
        (folder / "workspace").mkdir()
        settings = harness.Settings(
            workspace=folder / "workspace",
            executable=install.executable,
            **scratch_settings(model, folder / "home"),
        )
        runtime = runtime_for(install.runtime)
        async with harness.open_client(runtime, settings) as client:
            await first_text(client)  # An agent's first run sets up its home.
        for number in range(rounds):
            for name, more in (await one_round(runtime, settings, turns, number % 2)).items():
                times[name] += more
    quartiles = [statistics.quantiles(times[name]) for name in COLUMNS]
    return [f"{mid * 1000:,.1f} ± {(high - low) * 500:.1f}" for low, mid, high in quartiles]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(AGENTS), help=", ".join(AGENTS))
    parser.add_argument("--rounds", type=int, default=10, help="processes for each side")
    parser.add_argument("--turns", type=int, default=5, help="turns on each process")
    options = parser.parse_args()
    print("| Agent |", " | ".join(COLUMNS.values()), "|\n|---|" + "---:|" * len(COLUMNS))
    for name in options.agents:
        with tempfile.TemporaryDirectory() as folder:
            cells = trio.run(measure, AGENTS[name], Path(folder), options.rounds, options.turns)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
