"""Shows a turn to a person, and puts the agent's requests and questions to them."""

import contextlib
import itertools
import json
import os
import sys
import termios
from collections.abc import Iterator

import trio

from .. import (
    Attachment,
    Diff,
    Event,
    ModeChanged,
    PermissionRequest,
    PlanUpdated,
    Question,
    Text,
    Thought,
    ToolCallStarted,
    ToolCallUpdated,
)
from . import forms
from .text import BOLD, DIM, GREEN, RED, YELLOW, one_line, printable, styled
from .views import View

_FRAMES = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME_SECONDS = 0.1
_STALL_SECONDS = 2.0  # After this long in the middle of a line, the spinner takes the next one.
_CATCH_UP_SECONDS = 0.05
_ERASE_LINE = "\r\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_PLAN_MARKS = {"completed": "[x]", "in_progress": "[>]"}


class Terminal(View):
    """Text as it comes, a line for each tool call, and a spinner that names the running one."""

    def __init__(self) -> None:
        super().__init__()
        self._running: dict[str, str] = {}  # The title of each unfinished tool call.
        self._open_line: str | None = None  # The style of a line that has not ended.
        self._spinning = False
        self._written_at = 0.0
        self._over = False
        self._asking = trio.Lock()

    async def show(self, event: Event) -> None:
        if self._asking.locked():
            async with self._asking:
                pass  # Nothing scrolls an open question away.
        match event:
            case Text(text):
                self._flow(text, "")
            case Thought(text):
                self._flow(text, DIM)
            case ToolCallStarted(id, title):
                self._running[id] = title
                self._end_line()
            case ToolCallUpdated(id) if id in self._running:
                self._update_tool_call(event)
            case PlanUpdated(entries) if entries:
                self._line("Plan", BOLD)
                for entry in entries:
                    self._line(
                        f"  {_PLAN_MARKS.get(entry.status, '[ ]')} {one_line(entry.content)}"
                    )
            case Attachment(kind):
                self._line(one_line(f"[{kind}: {event.name or event.uri or event.mime_type}]"), DIM)
            case ModeChanged(mode):
                self._line(one_line(f"[mode: {mode}]"), DIM)
            case _ if event.terminal:
                self._over = True
                self._end_line()
                for title in self._running.values():
                    self._line(f"… {one_line(title)}", YELLOW)
                self._running.clear()

    async def animate(self) -> None:
        if os.environ.get("TERM") == "dumb":
            return
        self._over, began = False, trio.current_time()
        for frame in itertools.cycle(_FRAMES):
            await trio.sleep(_FRAME_SECONDS)
            now = trio.current_time()
            if self._over:
                return
            stalled = now - self._written_at > _STALL_SECONDS
            if not self._asking.locked() and (self._open_line is None or stalled):
                self._end_line()
                title = one_line(next(reversed(self._running.values()), ""))
                status = styled(f"{frame} {now - began:.0f}s {title}", DIM)
                self.output.write(f"{_NO_WRAP}{status}{_WRAP}")
                self._spinning = True

    async def ask(self, request: PermissionRequest) -> bool:
        """A permission callback. Anything but a yes is a no."""
        await trio.sleep(_CATCH_UP_SECONDS)  # Let the text that led up to it be shown first.
        details = await trio.to_thread.run_sync(list, _details(request), abandon_on_cancel=True)
        async with self._asking:
            self._line(f"? {one_line(request.kind)}: {one_line(request.title)}", BOLD)
            for text, style in details:
                self._quote(text, style)
            return await self._confirm("Allow?")

    async def answer(self, question: Question) -> dict[str, object] | None:
        """An `on_question` callback. Ctrl-D declines, and so does skipping every field."""
        await trio.sleep(_CATCH_UP_SECONDS)
        fields, values = forms.fields(question.schema), {}
        async with self._asking:
            self._line("? The agent asks (Ctrl-D declines)", BOLD)
            self._quote(question.message)
            if not fields:
                return {} if await self._confirm("Accept?") else None
            for field in fields:
                self._quote("\n".join(field.lines()))
                while field.name not in values:
                    if (line := await self._input(f"{field.hint()}:")) is None:
                        return None
                    if not (line or field.required):
                        break
                    with contextlib.suppress(ValueError, KeyError):  # It is asked again.
                        values[field.name] = field.read(line)
        return values or None

    async def _confirm(self, question: str) -> bool:
        return (await self._input(f"{question} [y/N]") or "").lower() in ("y", "yes")

    async def _input(self, prompt: str) -> str | None:
        """The line that is typed next, or None at Ctrl-D."""
        await self.output.flush()
        # What was typed before the question was on the screen is no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        self._flow(f"  {prompt} ", BOLD)
        await trio.lowlevel.wait_readable(sys.stdin)
        line = os.read(sys.stdin.fileno(), 4096)
        if line.endswith(b"\n"):
            self._open_line = None
        return line.decode(errors="replace").strip() if line else None

    def _quote(self, text: str, style: str = "") -> None:
        """The margin keeps the agent's lines from passing for ours."""
        for line in text.split("\n"):
            self._line(f"  │ {line}", style)

    def _update_tool_call(self, event: ToolCallUpdated) -> None:
        title = self._running[event.id] = event.title or self._running[event.id]
        if event.status == "completed":
            self._line(f"✓ {one_line(title)}", GREEN)
        elif event.status == "failed":
            why = f": {one_line(event.output)}" if event.output else ""
            self._line(f"✗ {one_line(title)}{why}", RED)
        else:
            return
        del self._running[event.id]

    def _flow(self, text: str, style: str) -> None:
        if text := text.replace("\r", ""):
            if self._open_line != style:
                self._end_line()
            self.output.write(styled(printable(text), style))
            self._open_line = None if text.endswith("\n") else style
            self._written_at = trio.current_time()

    def _line(self, text: str, style: str = "") -> None:
        self._end_line()
        self.output.write(styled(printable(text), style) + "\n")

    def _end_line(self) -> None:
        if self._spinning:
            self.output.write(_ERASE_LINE)
        elif self._open_line is not None:
            self.output.write("\n")
        self._spinning, self._open_line = False, None


def _details(request: PermissionRequest) -> Iterator[tuple[str, str]]:
    """All that a yes would allow, as texts and their styles. Nothing is cut short."""
    if request.command:
        yield f"$ {request.command}", ""
    elif request.input and not request.diffs:
        yield json.dumps(request.input, indent=2, ensure_ascii=False), ""
    changed = {diff.path for diff in request.diffs}
    yield from ((path.replace("\n", r"\n"), "") for path in request.paths if path not in changed)
    for diff in request.diffs:
        yield from ((line, {"+": GREEN, "-": RED}.get(line[0], "")) for line in _unified(diff))


def _unified(diff: Diff) -> Iterator[str]:
    import difflib

    path = diff.path.replace("\n", r"\n")
    old, new = (text.split("\n") if text else [] for text in (diff.old_text, diff.new_text))
    yield f"{path} (new file)" if diff.old_text is None else path or "(no path)"
    yield from itertools.islice(difflib.unified_diff(old, new, lineterm=""), 2, None)
