"""What the runtimes that start a child process share."""

import os
import shutil
from collections.abc import Mapping

from ..errors import AgentUnavailable
from ..settings import Settings
from ..wire.child import Command


def command(
    settings: Settings, program: str, *arguments: str, env: Mapping[str, str], install: str
) -> Command:
    """The command for an agent that is on PATH or in the `executable` setting."""
    wanted = os.path.expanduser(settings.executable or program)
    found = shutil.which(wanted, path=env.get("PATH"))
    if found is None:
        raise AgentUnavailable(
            f"{wanted!r} was not found: install it with `{install}`, or give its path as the "
            "`executable` setting"
        ) from FileNotFoundError(wanted)
    return Command([found, *arguments], env, settings.workspace)
