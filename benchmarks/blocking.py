"""The blocking client beside the trio one, on the same child agent. Each figure is a median."""

import statistics
import sys
from collections import defaultdict
from pathlib import Path
from time import monotonic

import trio

import harness
import harness.blocking

AGENT = [sys.executable, str(Path(__file__).with_name("agent.py"))]
ROUNDS = 5
BURST = 200_000
TURNS = 400
CANCELS = {"hold": 200, "flood": 10}
TAKEN = {"hold": 1, "flood": 2000}

ROWS = {
    "events": "Events a second",
    "call": "One-chunk turn, `call()`",
    "stream": "One-chunk turn, `stream()`",
    "hold.wire": "`cancel()`, until the agent has it",
    "hold.free": "... until the caller has the terminal event",
    "flood.wire": "`cancel()` while the agent floods, until the agent has it",
    "flood.free": "... until the caller has the terminal event",
}


def blocking_round(samples):
    with harness.blocking.open_client(AGENT) as client:
        prompt = client.prompt().session("bench")
        when = prompt.user("when")
        when.call()

        began = monotonic()
        with prompt.user(f"burst {BURST}").stream() as turn:
            assert len([None for _ in turn]) == BURST + 1
        samples["events"].append(BURST / (monotonic() - began))

        for _ in range(TURNS):
            began = monotonic()
            when.call()
            called = monotonic()
            with when.stream() as turn:
                for _ in turn:
                    pass
            samples["stream"].append(monotonic() - called)
            samples["call"].append(called - began)

        for verb, times in CANCELS.items():
            for _ in range(times):
                with prompt.user(verb).stream() as turn:
                    for _ in range(TAKEN[verb]):
                        next(turn)
                    began = monotonic()
                    turn.cancel()
                    assert next(turn).terminal
                    samples[f"{verb}.free"].append(monotonic() - began)
                samples[f"{verb}.wire"].append(float(when.call().content) - began)


async def trio_round(samples):
    async with harness.open_client(AGENT) as client:
        prompt = client.prompt().session("bench")
        when = prompt.user("when")
        await when.call()

        began = monotonic()
        async with prompt.user(f"burst {BURST}").stream() as turn:
            assert len([None async for _ in turn]) == BURST + 1
        samples["events"].append(BURST / (monotonic() - began))

        for _ in range(TURNS):
            began = monotonic()
            await when.call()
            called = monotonic()
            async with when.stream() as turn:
                async for _ in turn:
                    pass
            samples["stream"].append(monotonic() - called)
            samples["call"].append(called - began)

        for verb, times in CANCELS.items():
            for _ in range(times):
                async with prompt.user(verb).stream() as turn:
                    for _ in range(TAKEN[verb]):
                        await anext(turn)
                    began = monotonic()
                    turn.cancel()
                    assert (await anext(turn)).terminal
                    samples[f"{verb}.free"].append(monotonic() - began)
                samples[f"{verb}.wire"].append(float((await when.call()).content) - began)


def main():
    sides = defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        trio.run(trio_round, sides[0])
        blocking_round(sides[1])
    print("| | trio | blocking |\n|---|---|---|")
    for row, label in ROWS.items():
        medians = [statistics.median(side[row]) for side in sides]
        cells = [f"{m:,.0f}" if row == "events" else f"{m * 1e6:,.0f} µs" for m in medians]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
