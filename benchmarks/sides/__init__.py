"""The three clients that `versus_sdk` compares. Each module has `run(scenarios)` and a class:

    call(prompt) -> text          a whole turn
    count(prompt) -> events       a streamed turn
    leave(prompt, events)         take some events, and stop in the usual way
    cancel_from_outside()         cancel the task or scope that holds a turn
    time_out()                    let a deadline end a turn
    busy(sessions)                a block during which that many other sessions stream

The three that cancel return the times at which the cancel began and the caller was free again,
and the first chunk of the turn.
"""

import sys
from pathlib import Path

AGENT = [sys.executable, "-S", str(Path(__file__).parent.parent / "agent.py")]
TIMEOUT = 0.003
