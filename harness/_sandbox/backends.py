"""The ways to confine a process, and which of them works here."""

import abc
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from .._transport.child import Confinement
from .._util import checks
from .reach import Reach

VARIABLE = "ACP_HARNESS_SANDBOX"
_NAMES = ("bubblewrap", "landlock", "seatbelt")  # Each is a class in the module of its name.
_PROBE_SECONDS = 10


class Backend(abc.ABC):
    """
    Attributes:
        hides: Whether it can hide or protect a path inside an allowed one. If not, it allows the
            path's neighbours one by one, and nothing new can be made beside them.
    """

    name: str
    hides: bool

    @abc.abstractmethod
    def blocks(self) -> bool:
        """Try it: whether what is granted can be read, and what is not cannot."""

    @abc.abstractmethod
    def confinement(
        self, reach: Reach, cwd: str, private: str
    ) -> AbstractContextManager[Confinement]:
        """How to start a process that has this reach, and the folder from `private_folder`."""

    @contextmanager
    def private_folder(self, reach: Reach, temporary: str | None) -> Iterator[str]:
        """A folder for one process, which is gone afterwards."""
        if not (temporary and os.path.isabs(temporary) and os.access(temporary, os.W_OK)):
            temporary = None
        with tempfile.TemporaryDirectory(None, "acp-harness-", temporary, True) as folder:
            yield os.path.realpath(folder)

    def link(self, reach: Reach, path: str, target: str) -> None:
        """Put a symbolic link in the private folder."""
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(target, path)


def available() -> Backend | None:
    if (choice := os.environ.get(VARIABLE)) and choice not in (*_NAMES, "none"):
        raise ValueError(f"{VARIABLE}: {checks.unknown(choice, (*_NAMES, 'none'), 'back end')}")
    native = ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")
    tried = (name for name in native if name == choice or not choice)
    return next(filter(None, map(_probed, tried)), None)


@functools.cache
def _probed(name: str) -> Backend | None:
    module = importlib.import_module(f".{name}", __package__)
    backend: Backend = getattr(module, name.title())()
    try:
        return backend if backend.blocks() else None
    except (OSError, subprocess.TimeoutExpired):
        return None


def reads_only_the_first(wrapper: Sequence[str], granted: str, withheld: str) -> bool:
    """The probe for a back end that is a program."""
    script = 'true <"$0" && ! true <"$1" && echo blocked'
    argv = [*wrapper, "/bin/sh", "-c", script, granted, withheld]
    done = subprocess.run(argv, input=b"", capture_output=True, env={}, timeout=_PROBE_SECONDS)
    return done.stdout == b"blocked\n"
