"""Runs a command for an agent that leaves that to its client."""

import signal
from collections.abc import Iterable

import attrs
import trio

from .._acp.messages import ToolCall
from .._sandbox import open_confined
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import ConnectionLost, HarnessError
from .._values.limits import MIB
from .._values.sandbox import Sandbox
from .._values.settings import Settings


class Terminal:
    """Cancelling `scope` ends the command and all that it started, as its own exit does."""

    def __init__(self, settings: Settings, command: Command, output_limit: int | None) -> None:
        self.scope = trio.CancelScope()
        self._settings = settings
        self._command = command
        self._limit = min(output_limit or MIB, MIB)
        self._output = bytearray()
        self._truncated = False
        self._status = -int(signal.SIGKILL)
        self._exited = trio.Event()

    async def run(self) -> None:
        command = attrs.evolve(self._command, needs=Sandbox())  # It has no folders of its own.
        try:
            async with open_confined(command, self._settings, str, brief=True) as link:
                while True:
                    for line in await link.receive():
                        self._keep(line + b"\n")
        except ConnectionLost as end:
            self._status = self._status if end.exit_status is None else end.exit_status
        except (HarnessError, OSError) as error:
            self._keep(str(error).encode())
        finally:
            self._exited.set()

    async def wait(self) -> Json:
        await self._exited.wait()
        return self._exit_status()

    def output(self) -> Json:
        result = {"output": self._output.decode(errors="replace"), "truncated": self._truncated}
        return result | ({"exitStatus": self._exit_status()} if self._exited.is_set() else {})

    def _exit_status(self) -> Json:
        if self._status < 0:
            return {"signal": signal.strsignal(-self._status)}
        return {"exitCode": self._status}

    def _keep(self, data: bytes) -> None:
        self._output += data
        if len(self._output) > self._limit:
            del self._output[: -self._limit]
            self._truncated = True


def output_updates(calls: Iterable[ToolCall], terminal_id: str, text: str) -> list[Json]:
    """Gives a terminal's output to the calls that show it, which only point at the terminal."""
    content = [{"type": "content", "content": {"type": "text", "text": text}}]
    return [
        {"sessionUpdate": "tool_call_update", "toolCallId": call.tool_call_id, "content": content}
        for call in calls
        if any(item.terminal_id == terminal_id for item in call.content or ())
    ]
