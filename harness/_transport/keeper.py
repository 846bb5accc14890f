"""Stands between the host and one agent, so that nothing the agent starts outlives it.

Agents put their commands and MCP servers in other process groups, and some leave them behind.
The keeper is an ancestor of them all: on Linux it adopts their orphans, and elsewhere it notes
its descendants twice a second. When the agent exits, or the lifeline to the host closes (as it
does when the host is killed outright), it ends every one, and only then exits itself.

It runs as `python -I -S keeper.py LIFELINE STDIN STDOUT [LANDLOCK_RULES]`, which are descriptors,
and imports little before the agent is started. It reads `(argv, env, psutil's folder, the private
folder)` from the lifeline, and writes one line back: the agent's exit status, or why it could not
be started. Under bubblewrap it is the first process of a namespace, and all in it are its own.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` imports enum: 5 ms.
import marshal
import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import psutil

EOF_SECONDS = 0.4  # For the agent to exit by itself once its stdin has closed.
TERM_SECONDS = 1.0  # For whatever is left to obey SIGTERM.
KILL_SECONDS = 1.0  # For the kernel to carry out SIGKILL.
# What root keeps in a sandbox: its way with files, whoever owns them.
KEPT_CAPABILITIES = {"CAP_CHOWN": 0, "CAP_DAC_OVERRIDE": 1, "CAP_FOWNER": 3}
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 36, 38
_LANDLOCK_RESTRICT_SELF = 446
_CAPABILITIES_VERSION = 0x20080522


class Keeper:
    def __init__(self, lifeline: int) -> None:
        self.lifeline = lifeline
        self.agent = 0
        self.known: set[psutil.Process] = set()
        self.is_first = os.getpid() == 1
        self.adopts = _adopt_orphans()
        self.signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        os.set_inheritable(lifeline, False)
        if self.is_first:
            _prctl(_PR_SET_DUMPABLE, 0)  # Or the agent could take the lifeline.
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def run(self, stdin: int, stdout: int, ruleset: int | None = None) -> None:
        host = os.getppid()
        with open(self.lifeline, "rb", closefd=False) as orders:
            argv, env, psutil_folder, private = marshal.load(orders)
        sys.path.append(psutil_folder)
        for stream, descriptor in enumerate((stdin, stdout)):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        self.agent = os.fork()
        if not self.agent:
            self.become(argv, env, ruleset)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(null, stream)  # Or the host would never see the agent close them.
        self.watch()
        self.sweep()
        if private and os.getppid() != host:
            import shutil

            shutil.rmtree(private, ignore_errors=True)

    def become(self, argv: list[str], env: dict[str, str], ruleset: int | None) -> None:
        try:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            if ruleset is not None:
                restrict(ruleset)
                os.close(ruleset)
            os.execve(argv[0], argv, env)
        except OSError as error:
            self.report(error.strerror)
        finally:
            os._exit(127)

    def watch(self) -> None:
        """Return when the agent has exited, or has had its time to."""
        poll = select.poll()
        poll.register(self.signals, select.POLLIN)
        poll.register(self.lifeline, select.POLLIN)
        while self.reap() and self.agent:
            if not self.adopts:
                self.survivors()
            ready = dict(poll.poll(None if self.adopts else 500))
            if self.lifeline in ready:
                break
            if self.signals in ready and set(os.read(self.signals, 256)) != {signal.SIGCHLD}:
                return
        if not self.adopts:
            self.survivors()
        deadline = time.monotonic() + EOF_SECONDS
        while self.reap() and self.agent and time.monotonic() < deadline:
            time.sleep(0.002)

    def sweep(self) -> None:
        for number, seconds in ((signal.SIGTERM, TERM_SECONDS), (signal.SIGKILL, KILL_SECONDS)):
            deadline = time.monotonic() + seconds
            told: set[psutil.Process] = set()
            if self.is_first and self.reap():
                _signal_all(number)
            while time.monotonic() < deadline:
                if not self.reap() and self.adopts:
                    return  # With orphans adopted, no child means no descendant.
                if not self.is_first:
                    if not (alive := self.survivors()):
                        self.reap()
                        return
                    for process in alive - told:
                        send_signal(process, number)
                    told |= alive
                time.sleep(0.01)

    def survivors(self) -> "set[psutil.Process]":
        import psutil

        found = set(psutil.Process().children(recursive=True))
        for orphan in self.known - found:
            try:
                if orphan.status() != psutil.STATUS_ZOMBIE:
                    found |= {orphan, *orphan.children(recursive=True)}
            except psutil.Error:
                pass
        self.known = found
        return found

    def reap(self) -> bool:
        """Collect the children that have exited, and tell whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self.agent:
                self.agent = 0
                self.report(os.waitstatus_to_exitcode(status))

    def report(self, what: object) -> None:
        try:  # noqa: SIM105
            os.write(self.lifeline, f"{what}\n".encode())
        except OSError:
            pass  # The host is gone.


def send_signal(process: "psutil.Process", number: int) -> None:
    """Signal a process, unless it is gone. psutil checks that its id has not been reused."""
    import psutil

    try:  # noqa: SIM105
        process.send_signal(number)
    except psutil.Error:
        pass


def restrict(ruleset: int) -> None:
    """Put this thread under Landlock's rules, without the capabilities that get around them."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    kept = sets[1] & sum(1 << number for number in KEPT_CAPABILITIES.values())
    if (
        libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept))
        or _prctl(_PR_SET_NO_NEW_PRIVS, 1)
        or libc.syscall(*map(ctypes.c_long, (_LANDLOCK_RESTRICT_SELF, ruleset, 0)))
    ):
        raise OSError(ctypes.get_errno(), "Landlock refused its rules")


def _signal_all(number: int) -> None:
    assert os.getpid() == 1  # Anywhere else, this would reach all of the user's processes.
    try:  # noqa: SIM105
        os.kill(-1, number)
    except ProcessLookupError:
        pass


def _adopt_orphans() -> bool:
    try:
        return _prctl(_PR_SET_CHILD_SUBREAPER, 1) == 0
    except (ImportError, AttributeError):
        return False


def _prctl(option: int, value: int) -> int:
    import ctypes

    return int(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


if __name__ == "__main__":
    lifeline, *descriptors = map(int, sys.argv[1:])
    Keeper(lifeline).run(*descriptors)
    os._exit(0)
