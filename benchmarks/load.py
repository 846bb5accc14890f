"""100,000 turns over 1,000 sessions, a tenth of them cancelled, while agents are killed at random.

Also the memory of an idle session, and the cost of a turn at 100 sessions and at 1,000.
"""

import argparse
import collections
import gc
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
            await trio.sleep(chance.uniform(0.1, 0.9))
            if live := [agent for keeper in ME.children() for agent in keeper.children()]:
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


async def cost_per_turn(sessions, turns=30_000):
    """Our CPU time for a turn, with every session running turns back to back, on four agents."""

    async def converse(name, count):
        for _ in range(count):
            await client.prompt("echo x").session(name).call()

    pool = harness.Pool(max_processes=4, sessions_per_process=sessions // 4)
    async with harness.open_client(AGENT, pool=pool) as client:
        for count in (1, turns // sessions):
            began = time.process_time()
            async with trio.open_nursery() as nursery:
                for number in range(sessions):
                    nursery.start_soon(converse, f"s{number}", count)
        return (time.process_time() - began) / turns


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
    rows = await storm(arguments.sessions, arguments.turns, random.Random(1))
    costs = [(await cost_per_turn(100), await cost_per_turn(1000)) for _ in range(5)]
    few, many = map(statistics.median, zip(*costs, strict=True))
    rows += [
        ("KB an idle session", f"{await idle_bytes(200) / 1000:.1f}"),
        ("CPU a turn at 100 sessions", f"{few * 1e6:.0f} µs"),
        ("CPU a turn at 1,000 sessions", f"{many * 1e6:.0f} µs ({many / few:.2f} times)"),
    ]
    print("| | |\n|---|---|", *(f"| {name} | {value} |" for name, value in rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=100_000)
    trio.run(main, parser.parse_args())
