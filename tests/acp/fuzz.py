"""Fuzzes framing and decoding through the whole client, with atheris: `nox -s fuzz`."""

import sys
import tempfile
from pathlib import Path

import atheris
import trio
import trio.testing

with atheris.instrument_imports(include=["harness"]):
    import harness  # noqa: F401

from .traffic import MESSAGES, check, play, stream_of

OPENING = stream_of(MESSAGES)[:2]


def one_input(data):
    piece = 1 + 16 * data[0] if data else 1

    def events(cuts):
        clock = trio.testing.MockClock(autojump_threshold=0)
        return trio.run(play, [*OPENING, data[1:]], cuts, clock=clock)

    whole = events([65536])
    check(whole)
    assert repr(events([piece])) == repr(whole)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        turn = stream_of(MESSAGES)[2]
        for number, seed in enumerate([turn, *turn.splitlines(keepends=True)]):
            Path(corpus, str(number)).write_bytes(b"\x03" + seed)
        atheris.Setup([*sys.argv, corpus], one_input)
        atheris.Fuzz()
