"""An agent that follows a script."""

import pickle
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

import trio
import trio.testing

from .. import Operation, Runtime, Settings
from .._util import checks
from .._util.aliases import Json, StrPath
from .._util.groups import open_service_nursery
from ._agent_process import ScriptedProcess
from ._pipe import Pipe
from ._script import Conversations, Script
from ._steps import Ask, Echo, OnCancel, Step

_EXIT_SECONDS = 0.5


class ScriptedAgent(Runtime):
    """An agent that needs no model, and can misbehave on purpose.

    Give it to `open_client` and it runs in memory, on trio's clock, mock or real. `command` runs
    the same script as a real child process.

    Args:
        steps: What it does for a prompt that matches no `on` rule. The default is `Echo()`.
        operations: What it offers for its stored conversations.
        models: The models that it offers. The first is its default.
        modes: Likewise, its modes.
        page_size: The length of a page of `session/list`.

    Attributes:
        received: Every message that it has received in memory.
        starts: How many times it has been started in memory.
    """

    id = "scripted"

    def __init__(
        self,
        *steps: Step,
        operations: Iterable[Operation] = tuple(Operation),
        models: Sequence[str] = ("small", "large"),
        modes: Sequence[str] = ("work", "plan"),
        page_size: int = 50,
    ) -> None:
        self.received: list[Json] = []
        self.starts = 0
        offered = [Operation(operation).value for operation in operations]
        self._script = Script(_checked(steps) or [Echo()], offered, models, modes, page_size)
        self._conversations = Conversations()
        self._running: dict[ScriptedProcess, trio.lowlevel.TrioToken] = {}

    def __repr__(self) -> str:
        script = self._script
        options = [
            f"{name}={getattr(script, name)!r}" for name in ("operations", "models", "modes")
        ]
        calls = [("ScriptedAgent", [*map(repr, script.default), *options])]
        for name, rules in [(".on", script.by_prompt), (".before", script.by_method)]:
            calls += [(name, [*map(repr, (key, *steps))]) for key, steps in rules.items()]
        return "".join(f"{name}({', '.join(arguments)})" for name, arguments in calls)

    def on(self, trigger: str, *steps: Step) -> Self:
        """Take these steps for a prompt that contains `trigger`. The longest trigger wins.

        Unless a step answers the prompt, `end_turn` follows the last one. A cancel stops them
        at the next step that waits.
        """
        self._script.by_prompt[checks.text(trigger, "a trigger")] = _checked(steps)
        return self

    def before(self, method: str, *steps: Step) -> Self:
        """Take these steps before answering an ACP method, such as "session/new"."""
        self._script.by_method[str(method)] = _checked(steps)
        return self

    def params(self, method: str) -> list[Json]:
        """The parameters of each message with this method that it has received in memory."""
        return [message["params"] for message in self.received if message.get("method") == method]

    @property
    def running(self) -> int:
        """How many of its processes are running in memory."""
        return len(self._running)

    def kill(self) -> None:
        """End all of its processes in memory, from any thread. Their conversations stay stored."""
        for process, token in self._running.copy().items():
            if not trio.lowlevel.in_trio_run():
                with suppress(trio.RunFinishedError):
                    trio.from_thread.run_sync(process.exit, -9, trio_token=token)
            elif token is trio.lowlevel.current_trio_token():
                process.exit(-9)
            else:  # Another thread's loop, which this one must not block on.
                self._running.pop(process, None)
                with suppress(trio.RunFinishedError):
                    token.run_sync_soon(process.exit, -9)

    def command(self, folder: StrPath) -> list[str]:
        """The command that runs this script as a child process.

        The script, as it stands now, and the conversations are kept in `folder`. A principal's
        are kept in the home that they are given.
        """
        home = Path(folder).resolve()
        script, conversations = home / "script.pickle", home / "conversations"
        conversations.mkdir(parents=True, exist_ok=True)
        script.write_bytes(pickle.dumps(self._script))
        # Each by name, so that the sandbox lends them even if `folder` is the workspace.
        paths = Path(__file__).with_name("_child.py"), script, conversations
        return [sys.executable, "-P", *map(str, paths)]

    def needs_own_store(self, settings: Settings) -> bool:
        return False  # In memory it has no tools.

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[trio.abc.Stream]:
        to_agent, stdin = trio.testing.memory_stream_one_way_pair()
        stdout = Pipe()
        life, gone = trio.CancelScope(), trio.Event()

        def write(data: bytes, stderr: bool) -> None:
            if not stderr and process in self._running:
                stdout.put(data)

        def exit(status: int) -> None:
            self._running.pop(process, None)
            stdout.put_eof()
            life.cancel()

        process = ScriptedProcess(
            self._script, self._conversations, write, exit, self.received.append, stdout.room
        )

        async def live() -> None:
            with life:
                await process.serve(stdin)
            gone.set()

        self.starts += 1
        self._running[process] = trio.lowlevel.current_trio_token()
        try:
            async with open_service_nursery() as nursery:
                nursery.start_soon(live)
                yield trio.StapledStream(to_agent, stdout)
                to_agent.close()
                with trio.move_on_after(_EXIT_SECONDS):
                    await gone.wait()
        finally:
            exit(-9)


def _checked(steps: Sequence[Step]) -> Sequence[Step]:
    if not isinstance(steps, Sequence) or isinstance(steps, str):
        raise ValueError(f"expected a list of steps, such as [Say('text')], not {steps!r:.60}")
    for step in steps:
        if not isinstance(step, Step):
            raise ValueError(f"expected a step, such as Say('text'), not {step!r:.60}")
        if isinstance(step, Ask):
            _checked(step.allowed)
            _checked(step.refused)
        elif isinstance(step, OnCancel):
            _checked(step.steps)
    return steps
