"""Reads a line with editing and history, while trio goes on running."""

import contextlib
import os
import readline
import sys
import termios
from pathlib import Path

import trio

_HISTORY_LINES = 1000
_CONTROL_CHARACTERS = 6  # Their place in a terminal's attributes.


class Keyboard:
    def __init__(self, history: Path) -> None:
        self._history = history
        readline.set_auto_history(False)
        readline.set_history_length(_HISTORY_LINES)
        if "libedit" in (readline.__doc__ or ""):
            readline.parse_and_bind("bind ^C em-kill-line")
        else:
            readline.parse_and_bind(r'"\C-c": kill-whole-line')
            readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one prompt.
        self._load()

    async def read(self) -> str | None:
        """The next line, or None at Ctrl-D. Cancelling this is final: its thread stays."""
        before, during = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
        # No signal reaches readline on a thread, so Ctrl-C becomes a key that clears the line.
        disabled = os.fpathconf(sys.stdin.fileno(), "PC_VDISABLE")
        during[_CONTROL_CHARACTERS][termios.VINTR] = disabled
        termios.tcsetattr(sys.stdin, termios.TCSANOW, during)
        try:
            line = await trio.to_thread.run_sync(input, "> ", abandon_on_cancel=True)
        except EOFError:
            return None
        finally:
            with contextlib.suppress(termios.error):  # The terminal may have been closed.
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
        if line.strip():
            self._remember(line)
        return line

    def _load(self) -> None:
        with contextlib.suppress(OSError):
            readline.read_history_file(self._history)

    def _remember(self, line: str) -> None:
        if self._history.exists():  # Another chat may have added to it.
            readline.clear_history()
            self._load()
        readline.add_history(line)
        with contextlib.suppress(OSError):
            self._history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            readline.write_history_file(self._history)
