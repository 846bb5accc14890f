"""The ways to print a turn for another program, and the loop that prints one."""

import base64
import json
import re
import signal
from collections.abc import AsyncIterator
from typing import Any, get_args

import attrs
import trio

from .. import Event, HarnessError, Prompt, Text, Turn
from .._util.groups import open_service_nursery
from .output import Output

_LAST_WORDS_SECONDS = 1.0  # After a signal, for a reader that may have stopped reading.


class View:
    """Prints the events of a turn."""

    def __init__(self) -> None:
        self.output = Output()

    async def show(self, event: Event) -> None:
        raise NotImplementedError

    async def animate(self) -> None:
        """Runs beside the turn."""


class Answer(View):
    """The answer as the agent gave it, ending in a newline."""

    _last = "\n"

    async def show(self, event: Event) -> None:
        if type(event) is Text and event.text:
            self.output.write(event.text)
            self._last = event.text
        elif event.terminal and not self._last.endswith("\n"):
            self.output.write("\n")


class JsonLines(View):
    """One event a line, in ASCII, so that no control character or line break comes through raw."""

    def __init__(self) -> None:
        super().__init__()
        self._encode = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
        self._types = {
            kind: re.sub(r"\B([A-Z])", r"_\1", kind.__name__).lower() for kind in get_args(Event)
        }

    async def show(self, event: Event) -> None:
        self.output.write(self._encode({"type": self._types[type(event)], **_plain(event)}) + "\n")


class Goose(View):
    """The JSON lines of the goose wrapper."""

    def __init__(self, runtime_id: str) -> None:
        from ..blocking import GooseLines

        super().__init__()
        self._lines = GooseLines(runtime_id)

    async def show(self, event: Event) -> None:
        for line in self._lines.render(event):
            self.output.write(line + "\n")


def _plain(value: Any) -> Any:
    if isinstance(value, HarnessError):
        return {"type": type(value).__name__, "message": str(value)}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return attrs.asdict(value, recurse=False)


async def show_turn(
    prompt: Prompt, view: View, signals: AsyncIterator[int]
) -> tuple[Turn, signal.Signals | None]:
    """Run a turn and print it. Returns the turn, and the signal that ended it, if one did."""
    received = None

    async def cancel_on_signal() -> None:
        nonlocal received
        received = signal.Signals(await anext(signals))
        turn.cancel()
        nursery.cancel_scope.deadline = trio.current_time() + _LAST_WORDS_SECONDS

    async with prompt.stream() as turn, open_service_nursery() as nursery:
        for job in (cancel_on_signal, view.output.keep_flushing, view.animate):
            nursery.start_soon(job)
        async for event in turn:
            await view.show(event)
            if view.output.is_full:
                await view.output.flush()
        await view.output.flush()
    return turn, received
