"""`acp-harness run` beside `acpx exec`: the whole process, from its start to its exit.

Both drive the same quick-starting agent, with a scratch home, and print to a pipe. The order
alternates, one round warms the caches, and each figure is the median of the other rounds. acpx is
installed, pinned, into `.agents/acpx`, which needs Node 22.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness._host.environment import environment
from harness._values.settings import Settings
from harness.testing import scratch_env
from tests import installs

from . import agent

ACPX = installs.Install("acpx", "acpx@0.19.1", program="acpx")
OURS = Path(sys.executable).with_name("acp-harness")
AGENT = shlex.join([sys.executable, "-I", "-S", agent.__file__])

# Each of our formats, and the one of acpx that prints the same. Its JSON is the wire's own lines.
FORMATS = {"text": "quiet", "json": "json", "goose": None}


def seconds(argv, chunks, home):
    env = environment(Settings(env=scratch_env(home)))
    began = time.perf_counter()
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env, cwd=home, check=True
    )
    took = time.perf_counter() - began
    if (printed := done.stdout.count(agent.WORDS.strip())) != chunks:
        sys.exit(f"{argv[0]} printed {printed} of {chunks} chunks")
    return took


def row(chunks, format, rounds, home):
    prompt = f"burst {chunks}"
    sides = {"ours": [OURS, "run", "--command", AGENT, "--format", format, prompt]}
    if theirs := FORMATS[format]:
        sides["acpx"] = [ACPX.executable, "--agent", AGENT, "--format", theirs, "exec", prompt]
    samples = {side: [] for side in sides}
    for round in range(1 + rounds):
        for side in sorted(sides, reverse=bool(round % 2)):
            samples[side].append(seconds(sides[side], chunks, home))
    ours, *acpx = (statistics.median(each[1:]) for each in samples.values())
    beside = f"{acpx[0] * 1000:,.0f} | {ours / acpx[0]:.2f}" if acpx else "|"
    return f"| {chunks:,} | `{format}` | {ours * 1000:,.0f} | {beside} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="three times as many for one chunk")
    rounds = parser.parse_args().rounds
    if not installs.has_node():
        sys.exit(f"acpx needs Node {installs.NODE_MAJOR} or newer on PATH")
    installs.install(ACPX)
    print("| Chunks | Format | `acp-harness run`, ms | `acpx exec`, ms | Ratio (target 0.50) |")
    print("|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as home:
        print(row(1, "text", 3 * rounds, home), flush=True)
        for chunks in (10_000, 100_000):
            for format in FORMATS:
                print(row(chunks, format, rounds, home), flush=True)


if __name__ == "__main__":
    main()
