"""Confines with Landlock, which Linux has built in. The keeper puts the agent under the rules.

Landlock can only allow. To keep one path from a folder, each of its neighbours is allowed.
"""

import ctypes
import os
import stat
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from .._transport import keeper
from .._transport.child import Confinement
from .._util.forks import kept_from_forks
from .backends import Backend
from .reach import Access, Reach, entries, inherited, parents

_CREATE_RULESET, _ADD_RULE = 444, 445
_LEAST_VERSION = 3  # Before it, any file could be truncated.

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES = 1 << 6 | 1 << 11
_TRUNCATE, _IOCTL, _CONNECT = 1 << 14, 1 << 15, 1 << 16
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL | _CONNECT
_RIGHTS = {
    Access.NONE: 0,
    Access.READ: _EXECUTE | _READ_FILE | _READ_DIR | _CONNECT,
    Access.WRITE: ~_MAKE_DEVICES,
}
_SIGNALS = 2

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm")

_libc = ctypes.CDLL(None, use_errno=True)


class Landlock(Backend):
    name = "landlock"
    hides = False

    def blocks(self) -> bool:
        self._version = _call(_CREATE_RULESET, None, 0, 1)
        if self._version < _LEAST_VERSION:
            return False
        readable: list[str] = []

        def confine_this_thread() -> None:
            with suppress(OSError), self._ruleset({__file__: _READ_FILE}) as ruleset:
                keeper.restrict(ruleset)
                for path in (__file__, keeper.__file__):
                    os.close(os.open(path, os.O_RDONLY))
                    readable.append(path)

        thread = threading.Thread(target=confine_this_thread)
        thread.start()
        thread.join()
        return readable == [__file__]

    @contextmanager
    def confinement(self, reach: Reach, cwd: str, private: str) -> Iterator[Confinement]:
        reach.grant(private, Access.WRITE)
        reach.grant("/proc", Access.READ)  # Landlock itself guards other processes' secrets.
        for name in _DEVICES:
            reach.grant(f"/dev/{name}", Access.WRITE)
        rules = reach.rules()
        rights = dict.fromkeys(reach.listed, _READ_DIR) | _rights(rules)
        with self._ruleset(rights) as ruleset, kept_from_forks(ruleset):
            yield Confinement(self.name, ruleset=ruleset, private=private)

    @contextmanager
    def _ruleset(self, rights: Mapping[str, int]) -> Iterator[int]:
        newest = _CONNECT if self._version >= 9 else _IOCTL if self._version >= 5 else _TRUNCATE
        handled = 2 * newest - 1
        wanted = struct.pack("QQQ", handled, 0, _SIGNALS if self._version >= 6 else 0)
        ruleset = _call(_CREATE_RULESET, wanted, len(wanted), 0)
        try:
            for path, allowed in rights.items():
                with suppress(OSError):  # What is missing, or not ours to open, is not allowed.
                    _allow(ruleset, path, allowed & handled)
            yield ruleset
        finally:
            os.close(ruleset)


def _split_folders(rules: Mapping[str, Access]) -> dict[str, Access]:
    """The folders that hold a path with less access than they have, and the least of those."""
    split: dict[str, Access] = {}
    for path, access in rules.items():
        for folder in parents(path):
            if access < rules.get(folder, inherited(rules, folder)):
                split[folder] = min(access, split.get(folder, access))
    return split


def _rights(rules: Mapping[str, Access]) -> dict[str, int]:
    split = _split_folders(rules)
    rights = {path: _RIGHTS[access] for path, access in rules.items() if access}
    for folder in split:
        whole = _RIGHTS[rules.get(folder, inherited(rules, folder))]
        rights |= {each.path: whole for each in entries(folder) if each.path not in rules}
    return rights | {folder: _RIGHTS[least] | _READ_DIR for folder, least in split.items()}


def _allow(ruleset: int, path: str, rights: int) -> None:
    target = os.open(path, os.O_PATH | os.O_NOFOLLOW)  # A link is judged by where it leads.
    try:
        if not stat.S_ISDIR(os.fstat(target).st_mode):
            rights &= _ON_FILES
        _call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, target), 0)
    finally:
        os.close(target)


def _call(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(_libc.syscall(*words))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
