"""An agent as a child process, spoken to over its standard streams."""

import codecs
import importlib.util
import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import attrs
import trio

from .._util import checks
from .._util.forks import kept_from_forks
from .._util.groups import open_service_nursery
from .._util.lines import Lines
from .._values import servers
from .._values.errors import AgentUnavailable, ConnectionLost, HarnessError
from .._values.sandbox import Sandbox
from .link import FLUSH_SECONDS, READ_SIZE, Link, check_length

STOP_SECONDS = 3.0  # Covers the keeper's EOF, TERM and KILL steps.
_STATUS_SECONDS = 0.25  # For the exit status to follow the end of stdout.
_STDERR_TAIL = 4096
_KEEPER = str(Path(__file__).with_name("keeper.py"))
_CONFINED = (
    " (it was confined by {}: if it needs more files, name them in"
    " sandbox=Sandbox(read=[...], write=[...]), or set sandbox=False)"
)


@attrs.frozen
class Command:
    """How to start an agent. `env` is its whole environment, whose PATH finds the program.

    `needs` names the agent's own files and folders, for the sandbox. None means unknown.
    """

    argv: tuple[str, ...] = attrs.field(converter=checks.argv, repr=False)
    env: Mapping[str, str] = attrs.field(converter=servers.env, repr=False)
    cwd: Path
    needs: Sandbox | None = None


@attrs.frozen
class Confinement:
    """How a sandbox has a process started.

    Attributes:
        name: The back end's.
        around_keeper: A command that runs the keeper as the first process of a namespace.
        descriptors: Open files for that command.
        around_agent: A command that becomes the agent.
        ruleset: The descriptor of the Landlock rules to put the agent under.
        private: A folder for the keeper to remove, if the host has not lived to.
    """

    name: str = ""
    around_keeper: Sequence[str] = ()
    descriptors: Sequence[int] = ()
    around_agent: Sequence[str] = ()
    ruleset: int | None = None
    private: str | None = None


@attrs.frozen
class Confined(Command):
    confinement: Confinement = attrs.field(kw_only=True, repr=False)


class ChildLink(Link):
    def __init__(
        self,
        keeper: trio.Process,
        lifeline: socket.socket,
        streams: tuple[int, int, int],
        mask: Callable[[str], str],
        confinement: Confinement,
    ) -> None:
        super().__init__()
        self._confinement = confinement
        self._keeper = keeper
        self._born = time.monotonic()
        self._lifeline = lifeline
        self._stdin, self._stdout, self._stderr = streams
        self._mask = mask
        self._lines = Lines(check_length)
        self._stderr_tail = ""
        self._decode_stderr = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._report = ""
        self._reported = trio.Event()
        self._reads_left = 16  # After a failure: what a pipe can hold, and no endless orphan.

    def send(self, data: bytes | memoryview) -> None:
        if not self._unsent and not self._failure:
            try:
                written = os.write(self._stdin, data)
            except BlockingIOError:
                written = 0
            except OSError:
                return self._fail(ConnectionLost("the agent closed its stdin"))
            if written == len(data):
                return
            data = memoryview(data)[written:]
        super().send(data)

    async def receive(self) -> list[bytes]:
        if self._failure:
            self._reads_left -= 1
        else:
            try:  # noqa: SIM105
                await trio.lowlevel.wait_readable(self._stdout)
            except trio.ClosedResourceError:
                pass
        try:
            data = os.read(self._stdout, READ_SIZE) if self._reads_left > 0 else b""
        except BlockingIOError:
            if not self._failure:
                return []
            data = b""
        if data:
            return self._lines.feed(data)
        if last_line := self._lines.flush():
            return [last_line]
        raise await self._why_it_ended()

    async def end_commands(self, variable: str, value: str, since: float, until: float) -> None:
        def kill() -> None:
            import psutil

            from .keeper import send_signal

            with suppress(psutil.Error):
                keeper = psutil.Process(self._keeper.pid)
                epoch = keeper.create_time() - self._born
                for process in keeper.children(recursive=True):
                    with suppress(psutil.Error):
                        # Birth times come in ticks of 10 ms.
                        in_turn = since - 0.02 <= process.create_time() - epoch <= until
                        if in_turn and process.environ().get(variable) == value:
                            for doomed in (*process.children(recursive=True), process):
                                send_signal(doomed, signal.SIGKILL)

        if self._keeper.returncode is None:
            await trio.to_thread.run_sync(kill)

    async def _write(self, data: bytes | memoryview) -> int:
        await trio.lowlevel.wait_writable(self._stdin)
        try:
            return os.write(self._stdin, data)
        except BlockingIOError:
            return 0

    def _interrupt_receive(self) -> None:
        trio.lowlevel.notify_closing(self._stdout)

    async def _why_it_ended(self) -> HarnessError:
        if self._failure and not isinstance(self._failure, ConnectionLost):
            return self._failure
        with trio.move_on_after(_STATUS_SECONDS):
            await self._reported.wait()
        self._read_stderr()
        stderr = self._stderr_tail[-_STDERR_TAIL:].strip()
        hint = _CONFINED.format(self._confinement.name) if self._confinement.name else ""
        if not self._report:
            return ConnectionLost(f"the agent closed its standard streams{hint}", None, stderr)
        if not self._report.lstrip("-").isdigit():
            return AgentUnavailable(f"the agent's program could not be run: {self._report}{hint}")
        status = int(self._report)
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return ConnectionLost(f"the agent {how}{hint}", status, stderr)

    def _read_stderr(self) -> bool:
        try:
            data = os.read(self._stderr, READ_SIZE)
        except BlockingIOError:
            return True
        # Masked before it is cut, and kept long enough for the start of a secret to meet its end.
        text = self._mask(self._stderr_tail + self._decode_stderr(data))
        self._stderr_tail = text[-4 * _STDERR_TAIL :]
        return bool(data)

    @trio.lowlevel.enable_ki_protection
    async def _drain_stderr(self) -> None:
        while self._read_stderr():
            await trio.lowlevel.wait_readable(self._stderr)

    @trio.lowlevel.enable_ki_protection
    async def _drain_stdout(self) -> None:
        with suppress(trio.ClosedResourceError):
            while True:
                await trio.lowlevel.wait_readable(self._stdout)
                if not os.read(self._stdout, READ_SIZE):
                    return

    @trio.lowlevel.enable_ki_protection
    async def _watch_exit(self) -> None:
        # A child of the agent may hold stdout open, so its end alone would not tell.
        report = (await self._hear_keeper()).decode().partition("\n")[0]
        if not report and self._confinement.around_keeper:
            with trio.move_on_after(_STATUS_SECONDS / 2):
                if await self._keeper.wait() == 1:
                    self._read_stderr()
                    report = self._stderr_tail.strip() or "the sandbox could not be set up"
        self._report = report or str(-signal.SIGKILL)
        self._reported.set()
        self._fail(ConnectionLost("the agent exited"))

    async def _hear_keeper(self) -> bytes:
        await trio.lowlevel.wait_readable(self._lifeline)
        try:
            return self._lifeline.recv(1024)
        except ConnectionError:
            return b""

    async def _stop(self, close_stdin: Callable[[], None]) -> None:
        with trio.move_on_after(STOP_SECONDS, shield=True):
            with trio.move_on_after(FLUSH_SECONDS):
                await self._flush()
            close_stdin()
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            async with trio.open_nursery() as nursery:
                # An agent that cannot write cannot finish saving its conversation.
                nursery.start_soon(self._drain_stdout)
                nursery.start_soon(self._drain_stderr)
                while await self._hear_keeper():
                    pass
                nursery.cancel_scope.cancel()
            if self._confinement.around_keeper:
                await self._keeper.wait()  # It outlives the keeper, which outlives all the rest.
                return
        # For a keeper that was itself killed. Until it is reaped, its group id is still ours.
        if not self._confinement.around_keeper or self._keeper.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
        with trio.move_on_after(1, shield=True):
            await self._keeper.wait()


@asynccontextmanager
async def open_child(command: Command, mask: Callable[[str], str]) -> AsyncIterator[ChildLink]:
    """Start an agent. Leaving, even when cancelled, ends it and its descendants within 4 s."""
    how = command.confinement if isinstance(command, Confined) else Confinement()
    orders = _orders(command, how)
    with ExitStack() as ours, ExitStack() as our_stdin:
        with ExitStack() as theirs:
            their_stdin, stdin = _pipe(theirs, our_stdin)
            stdout, their_stdout = _pipe(ours, theirs)
            stderr, their_stderr = _pipe(ours, theirs)
            lifeline, their_lifeline = socket.socketpair()
            for owner, sock in ((ours, lifeline), (theirs, their_lifeline)):
                owner.enter_context(kept_from_forks(owner.enter_context(sock).fileno()))
            for end in (stdin, stdout, stderr, lifeline.fileno()):
                os.set_blocking(end, False)
            # Not as standard streams, which a sandbox's own process would hold open.
            passed = [their_lifeline.fileno(), their_stdin, their_stdout]
            passed += [] if how.ruleset is None else [how.ruleset]
            keeper = await trio.lowlevel.open_process(
                [*how.around_keeper, sys.executable, "-I", "-S", _KEEPER, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=their_stderr,
                pass_fds=[*passed, *how.descriptors],
                cwd=command.cwd,
                env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
                start_new_session=True,  # Ctrl-C is for the host, which stops things in order.
            )
        link = ChildLink(keeper, lifeline, (stdin, stdout, stderr), mask, how)
        try:
            with suppress(ConnectionError):  # The link will tell why.
                while orders:
                    await trio.lowlevel.wait_writable(lifeline)
                    orders = orders[lifeline.send(orders) :]
            async with open_service_nursery() as nursery:
                for service in (link._keep_writing, link._drain_stderr, link._watch_exit):
                    nursery.start_soon(service)
                yield link
        finally:
            await link._stop(our_stdin.close)


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for owner, end in zip((reader, writer), ends, strict=True):
        owner.callback(os.close, end)
        owner.enter_context(kept_from_forks(end))
    return ends


def _orders(command: Command, how: Confinement) -> bytes:
    name, *arguments = command.argv
    program = shutil.which(name, path=command.env.get("PATH"))
    if program is None:
        where = "is not an executable file" if os.sep in name else "is not on PATH"
        raise AgentUnavailable(f"the agent's program {name!r} {where}: install it, or fix its path")
    psutil = importlib.util.find_spec("psutil")
    assert psutil
    assert psutil.origin
    argv = [*how.around_agent, os.path.abspath(program), *arguments]
    psutil_folder = str(Path(psutil.origin).parent.parent)
    return marshal.dumps((argv, dict(command.env), psutil_folder, how.private))
