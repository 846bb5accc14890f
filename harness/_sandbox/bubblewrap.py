"""Confines with bubblewrap: the process sees a file tree, and processes, of its own.

The keeper runs inside, as the first process. There it hears the agent's true exit status, which
bubblewrap would fold into a number, and nothing can outlive it.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._transport import child, keeper
from .backends import Backend, reads_only_the_first
from .reach import Access, Reach, inherited, parents, within

# Not PATH, which may have a folder that an agent can write to.
_PLACES = "/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin"
_EMPTY = os.path.join(os.path.dirname(__file__), "empty")  # Stands in for a hidden file.
_FOR_THE_KEEPER = (
    *(keeper.__file__, sys.executable, f"{sys.prefix}/pyvenv.cfg"),
    *(f"{sys.base_prefix}/lib", f"{sys.base_prefix}/lib64"),
)
_IN_DEV = ("/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/core", "/dev/ptmx")


class Bubblewrap(Backend):
    name = "bubblewrap"
    hides = True

    def __init__(self) -> None:
        self._program = shutil.which("bwrap", path=_PLACES) or "/usr/bin/bwrap"

    def blocks(self) -> bool:
        reach = Reach()
        for path in ("/usr", "/bin", "/lib", "/lib64", "/nix", _EMPTY):
            reach.grant(path, Access.READ)
        return reads_only_the_first(self._argv(reach, "/", "/tmp"), _EMPTY, __file__)

    @contextmanager
    def private_folder(self, reach: Reach, temporary: str | None) -> Iterator[str]:
        yield "/dev/shm/private" if reach.access("/tmp") else "/tmp/private"  # Both in memory.

    def link(self, reach: Reach, path: str, target: str) -> None:
        reach.links[path] = target

    @contextmanager
    def confinement(self, reach: Reach, cwd: str, private: str) -> Iterator[child.Confinement]:
        for path in _FOR_THE_KEEPER:
            reach.grant(path, Access.READ)
        argv, descriptors = self._argv(reach, cwd, private), []
        with ExitStack() as stack:
            for path, content in reach.stand_ins.items():
                if reach.access(path) == Access.READ and (data := content()):
                    file = stack.enter_context(open(os.memfd_create("stand-in"), "wb"))
                    file.write(data)
                    file.seek(0)
                    descriptors.append(file.fileno())
                    argv += ["--ro-bind-data", str(file.fileno()), path]
            yield child.Confinement(self.name, around_keeper=[*argv, "--"], descriptors=descriptors)

    def _argv(self, reach: Reach, cwd: str, private: str) -> list[str]:
        argv = [self._program, "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--cap-drop", "ALL"]
        if os.geteuid():
            argv += ["--unshare-user"]
        else:  # In a user namespace, root could not work on files that are another user's.
            for capability in keeper.KEPT_CAPABILITIES:
                argv += ["--cap-add", capability]
            argv += ["--cap-add", "CAP_SETFCAP"]  # For the agent's own sandbox to map root.
        rules = {path: access for path, access in reach.rules().items() if os.path.exists(path)}
        root = rules.get("/")
        if root:
            argv += [_binding("/", root), "/", "/"]
        argv += ["--dev-bind", "/dev", "/dev"] if root == Access.WRITE else ["--dev", "/dev"]
        argv += ["--tmpfs", "/dev/shm", "--proc", "/proc"]
        if not os.geteuid():  # Root could change the kernel through these, with no capability.
            for path in ("/proc/sys", "/proc/sysrq-trigger"):
                argv += ["--ro-bind-try", path, path]
        sealed = [] if root else ["/"]  # Or what is written there would be lost without a word.
        if not reach.access("/tmp"):
            argv += ["--tmpfs", "/tmp"]
            tops = {"/".join(path.split("/")[:3]) for path in rules if path.startswith("/tmp/")}
            rules = dict.fromkeys(tops, Access.NONE) | rules  # To be sealed as well.
        argv += ["--dir", private]

        for path, access in sorted((_pins(reach, rules) | rules).items()):
            if path in ("/", "/dev", "/proc"):
                continue
            if access:
                argv += [_binding(path, access), path, path]
            elif os.path.isdir(path):
                argv += ["--tmpfs", path]
                sealed.append(path)
            else:
                argv += ["--ro-bind", _EMPTY, path]
        for link, target in reach.links.items():
            if not inherited(rules, link) and not within(link, "/proc") and link not in _IN_DEV:
                argv += ["--symlink", target, link]
        if not reach.access(cwd):
            argv += ["--dir", cwd]
        for path in sealed:
            argv += ["--remount-ro", path]
        return [*argv, "--chdir", cwd]


def _binding(path: str, access: Access) -> str:
    if access == Access.READ:
        return "--ro-bind-try"
    return "--dev-bind-try" if within(path, "/dev") else "--bind-try"


def _pins(reach: Reach, rules: dict[str, Access]) -> dict[str, Access]:
    """The folders above a protected path. Once mounted, they cannot be moved aside and remade."""
    return {
        folder: Access.WRITE
        for path, access in rules.items()
        if access < inherited(rules, path) and path not in reach.movable
        for folder in parents(path)
        if reach.access(folder) == Access.WRITE
    }
