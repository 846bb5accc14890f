"""Our public API beside the official SDK and a bare blocking loop, on one agent program.

Each round runs each side in a fresh interpreter, and the order alternates. A p50 or p99 is the
median over the rounds of that round's percentile.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
from time import monotonic

SIDES = ["ours", "sdk", "floor"]
BURST = 100_000
FLOOD_TAKEN = 2000

# The label, and the target: at which percentile, and how many times faster than the SDK.
ROWS = {
    "events": ("Events a second", 50, 15),
    "turn": ("One-chunk turn", 50, 2),
    "leave.wire": ("Leaving the block, until a sleeping agent has the cancel", 50, 3),
    "poll.wire": ("... until a polling agent has it", 50, 3),
    "leave.free": ("... until the caller is free", 50, None),
    "leave.next": ("... until the next turn is done", 50, 2),
    "flood.next": ("... the same, while the agent floods", 50, 50),
    "busy.wire": ("While 100 sessions stream: until a sleeping agent has the cancel", 99, 2),
    "busy-poll.wire": ("... until a polling agent has it", 99, 2),
    "busy.react": ("... from the chunk that made the caller leave, agent sleeping", 99, None),
    "outside.wire": ("The caller's scope or task, until a sleeping agent has the cancel", 50, 1),
    "outside.free": ("... until the caller is free", 50, None),
    "timeout.wire": ("The deadline, until a sleeping agent has the cancel", 50, None),
    "timeout.free": ("... until the caller is free", 50, None),
    "import": ("Import time", 50, 4),
    "memory": ("Resident memory after import, MB", 50, 2),
}

IMPORT = """
import time
began = time.perf_counter()
import {}
took = time.perf_counter() - began
import os, subprocess
print(took, int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024)
"""


async def scenarios(side):
    samples = {}

    def note(name, value):
        samples.setdefault(name, []).append(value)

    async def cancels(name, times, cancel, *arguments):
        for _ in range(times):
            began, freed, first_chunk = await cancel(*arguments)
            arrived = float(await side.call("when"))
            note(f"{name}.next", monotonic() - began)
            note(f"{name}.wire", arrived - began)
            note(f"{name}.free", freed - began)
            if first_chunk:
                note(f"{name}.react", arrived - float(first_chunk))

    for _ in range(300):
        await side.call("when")
    for _ in range(3000):
        began = monotonic()
        await side.call("when")
        note("turn", monotonic() - began)
    await cancels("leave", 2000, side.leave, "hold", 1)
    await cancels("poll", 2000, side.leave, "poll", 1)
    if hasattr(side, "time_out"):
        await cancels("outside", 1000, side.cancel_from_outside)
        await cancels("timeout", 200, side.time_out)
        async with side.busy(100):
            await cancels("busy", 2000, side.leave, "hold", 1)
            await cancels("busy-poll", 2000, side.leave, "poll", 1)
    await cancels("flood", 30, side.leave, "flood", FLOOD_TAKEN)
    began = monotonic()
    assert await side.count(f"burst {BURST}") == BURST
    note("events", BURST / (monotonic() - began))
    return samples


def run_round(side):
    command = [sys.executable, "-m", __spec__.name, "--side", side]
    samples = json.loads(subprocess.check_output(command))
    if package := {"ours": "harness", "sdk": "acp"}.get(side):
        command = [sys.executable, "-c", IMPORT.format(package)]
        runs = [map(float, subprocess.check_output(command).split()) for _ in range(3)]
        samples["import"], samples["memory"] = zip(*runs, strict=True)
    return samples


def percentile(rounds, name, rank):
    if name not in rounds[0]:
        return None
    return statistics.median(sorted(each[name])[len(each[name]) * rank // 100] for each in rounds)


def show(name, value):
    if value is None:
        return "-"
    if name in ("events", "memory"):
        return f"{value:,.0f}"
    return f"{value * 1e6:.0f} µs" if value < 0.001 else f"{value * 1e3:.1f} ms"


def table(results):
    yield "| p50 / p99 | Ours | SDK | Bare loop | Times better | Target |"
    yield "|---|---|---|---|---|---|"
    for name, (label, target_rank, target) in ROWS.items():
        ranks = [50] if name in ("events", "import", "memory") else [50, 99]
        values = {side: [percentile(results[side], name, r) for r in ranks] for side in SIDES}
        ratios = [sdk / ours for ours, sdk in zip(values["ours"], values["sdk"], strict=True)]
        ratios = [1 / ratio for ratio in ratios] if name == "events" else ratios
        cells = [" / ".join(show(name, value) for value in values[side]) for side in SIDES]
        verdict = ""
        if target:
            met = ratios[ranks.index(target_rank)] >= target
            verdict = f"{target}{' at p99' * (target_rank == 99)}: {'met' if met else '**missed**'}"
        row = [label, *cells, " / ".join(f"{ratio:.1f}" for ratio in ratios), verdict]
        yield f"| {' | '.join(row)} |".replace("- / -", "-")


def draw(results, path):
    import matplotlib.pyplot as plot

    titles = {
        "leave.wire": "Leaving the block, until a sleeping agent has the cancel",
        "poll.wire": "Leaving the block, until a polling agent has it",
        "busy.wire": "While 100 sessions stream, until a sleeping agent has it",
        "flood.next": "Under a flood, until the next turn is done",
    }
    labels = {"ours": "trio-acp-harness", "sdk": "official SDK", "floor": "bare loop"}
    figure, axes = plot.subplots(2, 2, figsize=(10, 6), sharey=True, layout="constrained")
    for axis, (name, title) in zip(axes.flat, titles.items(), strict=True):
        for side, colour in zip(SIDES, ["#0072b2", "#d55e00", "#777777"], strict=True):
            if values := [1e6 * value for each in results[side] for value in each.get(name, ())]:
                axis.ecdf(values, label=labels[side], color=colour)
        axis.set_title(title, fontsize=10)
        axis.set(xscale="log", xlabel="microseconds")
        axis.xaxis.set_major_formatter("{x:,.0f}")
        axis.xaxis.set_minor_formatter("")
        axis.grid(alpha=0.3)
    for axis in axes[:, 0]:
        axis.set_ylabel("share of cancels")
    axes[0, 0].legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", metavar="FILE", help="draw the cancel latencies to this file")
    parser.add_argument("--side", choices=SIDES, help="run one side once, and print its samples")
    arguments = parser.parse_args()
    if arguments.side:
        side = importlib.import_module(f"benchmarks.sides.{arguments.side}")
        return print(json.dumps(side.run(scenarios)))
    # So that a side's first run leaves its bytecode, and no import is timed from source.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    results = {side: [] for side in SIDES}
    for number in range(arguments.rounds):
        for side in SIDES[:: -1 if number % 2 else 1]:
            results[side].append(run_round(side))
    print(*table(results), sep="\n")
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
