"""What all parts of one client's engine share."""

import contextvars
import logging
from collections.abc import Awaitable, Callable

import trio

from .._agents.base import Runtime
from .._host.mcp import McpServers
from .._values.events import Notice
from .._values.secrets import Secrets
from .._values.settings import Settings

logger = logging.getLogger("harness")

_NOTICES_KEPT = 200
_NOTICE_CHARS = 2000


class Services:
    def __init__(self, runtime: Runtime, settings: Settings, nursery: trio.Nursery) -> None:
        self.runtime = runtime
        self.settings = settings
        self.workspace = settings.agent_workspace or str(settings.workspace)
        self.secrets = Secrets(settings)
        self.secrets.add(*runtime.secrets)
        self.mcp = McpServers(settings, self.secrets, self.start_soon)
        self.notices: dict[Notice, None] = {}
        self._nursery = nursery
        self._context = contextvars.copy_context()

    def start_soon(self, job: Callable[[], Awaitable[None]]) -> None:
        """Start a task in the client's nursery and context, whoever asks for it."""
        start_in(self._nursery, self._context, job)

    def notice(self, text: str, severity: str = "warning") -> None:
        notice = Notice(self.secrets(text)[:_NOTICE_CHARS], severity)
        self.notices[notice] = None
        if len(self.notices) > _NOTICES_KEPT:
            del self.notices[next(iter(self.notices))]


def start_in(
    nursery: trio.Nursery, context: contextvars.Context, job: Callable[[], Awaitable[None]]
) -> None:
    name = getattr(job, "func", job)
    context.copy().run(lambda: nursery.start_soon(_uninterrupted, job, name=name))


@trio.lowlevel.enable_ki_protection
async def _uninterrupted(job: Callable[[], Awaitable[None]]) -> None:
    # Ctrl-C goes to the application's main task, which then stops us in order.
    await job()
