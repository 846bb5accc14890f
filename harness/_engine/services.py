"""What all of one client's views and processes share."""

import contextvars
import logging
from collections.abc import Awaitable, Callable

import trio

from .._util.groups import start_in
from .._values.events import Notice

logger = logging.getLogger("harness")

_NOTICES_KEPT = 200
_NOTICE_CHARS = 2000


class Services:
    def __init__(self, nursery: trio.Nursery) -> None:
        self.notices: dict[Notice, None] = {}
        self._nursery = nursery
        self._context = contextvars.copy_context()

    def start_soon(self, job: Callable[[], Awaitable[None]]) -> None:
        """Start a task in the client's nursery and context, whoever asks for it."""
        start_in(self._nursery, self._context, job)

    def notice(self, text: str, severity: str) -> None:
        self.notices[Notice(text[:_NOTICE_CHARS], severity[:_NOTICE_CHARS])] = None
        if len(self.notices) > _NOTICES_KEPT:
            del self.notices[next(iter(self.notices))]
