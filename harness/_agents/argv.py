"""Any agent that speaks ACP on its standard streams."""

import hashlib
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from .. import _sandbox
from .._host.environment import environment
from .._transport.child import Command
from .._util import checks
from .._util.aliases import StrPath
from .._values.policy import Policy
from .._values.settings import Settings
from .base import Runtime, refuse_endpoint


class ArgvRuntime(Runtime):
    def __init__(self, argv: Sequence[StrPath]) -> None:
        self._argv = checks.argv(argv)
        self.id = os.path.basename(self._argv[0])

    @property
    def store_key(self) -> str:
        # The program alone may be `npx` or `docker`, and an argument may be a secret.
        digest = hashlib.sha256("\0".join(self._argv).encode()).hexdigest()
        return f"{self.id} {digest[:16]}"

    def check(self, settings: Settings) -> None:
        if settings.executable or settings.agent_config:
            raise ValueError(
                "executable and agent_config are for a named agent: put them in the command"
            )
        refuse_endpoint(settings)

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        if Policy.of(settings.permissions).guards_paths:  # Most agents act without asking.
            what = "an agent given as a command may not ask before it acts, so its policy"
            _sandbox.require(settings, what, "or use a named agent, ")
        yield Command(self._argv, environment(settings), settings.workspace)
