"""What the sandbox adds to a start: from `open_client` to the answer to `initialize`.

Run it as `python -m benchmarks.sandbox [ROUNDS]`. The workspace is the current folder. The first
start in a program also pays for the probe, which is shown apart.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import trio

import harness
from harness import _sandbox

AGENT = [sys.executable, "-I", "-S", str(Path(__file__).with_name("agent.py"))]
BACKENDS = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]


async def start(backend, permissions):
    os.environ["ACP_HARNESS_SANDBOX"] = backend
    sandbox = False if backend == "none" else None
    began = time.perf_counter()
    async with harness.open_client(AGENT, permissions=permissions, sandbox=sandbox) as client:
        await client.protocol_version()
        return (time.perf_counter() - began) * 1000


async def main(rounds):
    working = []
    for backend in BACKENDS:
        os.environ["ACP_HARNESS_SANDBOX"] = backend
        began = time.perf_counter()
        if _sandbox.backend(harness.Settings()):
            working.append(backend)
            print(f"{backend}: the probe takes {(time.perf_counter() - began) * 1000:.1f} ms")
    for permissions in ("read-only", "run"):
        times = {backend: [] for backend in ("none", *working)}
        for _ in range(rounds):  # In turn, so that a busy moment is shared.
            for backend, taken in times.items():
                taken.append(await start(backend, permissions))
        plain = statistics.median(times.pop("none"))
        for backend, taken in times.items():
            added = statistics.median(taken) - plain
            print(f"{backend}, {permissions}: adds {added:.1f} ms to {plain:.1f} ms")


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]) if sys.argv[1:] else 30)
