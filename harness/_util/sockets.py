"""Keeps sockets out of a forked child, where the code that closes them is not ours.

`kept_from_forks` takes a number, which may be another file's once a library has closed the socket.
"""

import os
from weakref import WeakSet

import trio

from . import forks

_private: WeakSet[trio.socket.SocketType] = WeakSet()


def keep_socket_from_forks(socket: trio.socket.SocketType) -> None:
    """For as long as it is open."""
    _private.add(socket)


def _blank() -> None:
    with forks.kept_from_forks(*(each.fileno() for each in _private if each.fileno() >= 0)):
        forks._blank()
    _private.clear()


os.register_at_fork(after_in_child=_blank)
