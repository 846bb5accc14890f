"""100,000 turns over 1,000 sessions, a tenth of them cancelled, while agents are killed at random.

Also the memory of an idle session, and the cost of a turn at 100 sessions and at 1,000.
"""

import argparse
import collections
import contextlib
import gc
import itertools
import random
import statistics
import time
import tracemalloc

import psutil
import trio

import harness

from .sides import AGENT

POOL = harness.Pool(max_processes=4, sessions_per_process=250)
ME = psutil.Process()


def count_tasks(task):
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return 1 + sum(map(count_tasks, children))


def resources():
    return {
        "tasks": count_tasks(trio.lowlevel.current_root_task()),
        "descriptors": ME.num_fds(),
        "processes": len(ME.children(recursive=True)),
    }


def running_agents():
    """Not the keeper or the sandbox around each."""
    for process in ME.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cmdline() == AGENT:
                yield process


async def storm(sessions, turns, chance):
    tally, memory, agents = collections.Counter(), [], set()

    async def converse(name):
        for number in range(turns // sessions):
            tag, cancel = f"{name}.{number}", chance.random() < 0.1
            events = []
            prompt = client.prompt(f"{'linger' if cancel else 'echo'} {tag}").session(name)
            async with prompt.stream() as turn:
                async for event in turn:
                    events.append(event)
                    if cancel:
                        turn.cancel()
            ends = sum(event.terminal for event in events)
            tally["missing terminal events"] += not events[-1].terminal
            tally["doubled terminal events"] += ends > 1
            tally["turns with another's output"] += any(e.text != tag for e in events[:-1])
            outcome = turn.outcome
            tally[type(getattr(outcome, "cause", outcome)).__name__] += 1
            tally["turns"] += 1
            if tally["turns"] % (turns // 10) == 0:
                gc.collect()
                memory.append(ME.memory_info().rss / 2**20)

    async def kill_at_random():
        while True:
            await trio.sleep(chance.uniform(0.05, 0.45))
            if live := list(running_agents()):
                agents.update(live)
                chance.choice(live).kill()
                tally["agents killed"] += 1

    before, began = resources(), time.monotonic()
    async with harness.open_client(AGENT, pool=POOL) as client, trio.open_nursery() as outer:
        outer.start_soon(kill_at_random)
        async with trio.open_nursery() as nursery:
            for number in range(sessions):
                nursery.start_soon(converse, f"s{number}")
        outer.cancel_scope.cancel()
    for name, count in resources().items():
        tally[f"leftover {name}"] = count - before[name]
    tally["leftover processes"] += sum(agent.is_running() for agent in agents)
    counts = sorted(tally.items(), key=lambda item: not item[0][0].isupper())
    return [
        *((name, f"{count:,}") for name, count in counts),
        ("seconds", f"{time.monotonic() - began:.1f}"),
        ("resident MB after each tenth", " ".join(f"{value:.0f}" for value in memory)),
    ]


async def cost_per_turn(sessions, at_once, turns=30_000):
    """Our CPU time for a turn on four agents, and the garbage collector's part of it."""
    collecting = 0

    def time_collection(phase, _):
        nonlocal collecting
        collecting += time.process_time() * (1 if phase == "stop" else -1)

    async def converse(names, count):
        for name in itertools.islice(itertools.cycle(names), count):
            await client.prompt("echo x").session(name).call()

    names = [f"s{number}" for number in range(sessions)]
    pool = harness.Pool(max_processes=4, sessions_per_process=sessions // 4)
    gc.callbacks.append(time_collection)
    async with harness.open_client(AGENT, pool=pool) as client:
        for total in (sessions, turns):  # The first opens the sessions.
            began, collecting = time.process_time(), 0
            async with trio.open_nursery() as nursery:
                for first in range(at_once):
                    nursery.start_soon(converse, names[first::at_once], total // at_once)
        gc.callbacks.remove(time_collection)
        return (time.process_time() - began) / turns, collecting / turns


async def idle_bytes(sessions):
    async with harness.open_client(AGENT, pool=POOL) as client:
        await client.prompt("echo x").call()
        tracemalloc.start()
        for number in range(sessions):
            for _ in range(70):  # Enough to fill a session's memory of message ids.
                await client.prompt("echo x").session(f"s{number}").call()
        await trio.sleep(0.1)
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return size / sessions


async def main(arguments):
    rows = []
    loads = [(100, 100), (1000, 100), (1000, 1000)]
    runs = [[await cost_per_turn(*load) for load in loads] for _ in range(9)]
    costs = [[*map(statistics.median, zip(*each))] for each in zip(*runs)]  # noqa: B905
    for (sessions, at_once), (cost, collecting) in zip(loads, costs, strict=True):
        figures = f"{cost * 1e6:.0f} µs ({cost / costs[0][0]:.2f} times)"
        figures += f", {collecting * 1e6:.0f} of them collecting garbage"
        rows.append((f"CPU a turn: {sessions:,} sessions, {at_once:,} turns at once", figures))
    rows.append(("KB an idle session", f"{await idle_bytes(200) / 1000:.1f}"))
    rows += await storm(arguments.sessions, arguments.turns, random.Random(1))
    print("| | |\n|---|---|", *(f"| {name} | {value} |" for name, value in rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=100_000)
    trio.run(main, parser.parse_args())
