"""Keeps descriptors from living on in a forked child, such as a `multiprocessing` worker.

A copy there would hold a pipe, a socket or a lock open after this process has closed it, or died.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import trio

_private: dict[object, tuple[int, ...]] = {}
_sockets: WeakSet[trio.socket.SocketType] = WeakSet()


@contextmanager
def kept_from_forks(*descriptors: int) -> Iterator[None]:
    """Leave the block before closing them."""
    _private[token := object()] = descriptors
    try:
        yield
    finally:
        _private.pop(token, None)


def keep_socket_from_forks(socket: trio.socket.SocketType) -> None:
    """For as long as it is open, where the code that closes it is not ours."""
    _sockets.add(socket)


def _blank() -> None:
    # Not closed: the objects that own these numbers are still there, and may close them again.
    null = os.open(os.devnull, os.O_RDWR)
    _private[None] = tuple(each.fileno() for each in _sockets if each.fileno() >= 0)
    _sockets.clear()
    while _private:
        for descriptor in _private.popitem()[1]:
            os.dup2(null, descriptor, inheritable=False)
    os.close(null)


os.register_at_fork(after_in_child=_blank)
