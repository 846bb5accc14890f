"""What the runtimes that start a child process share."""

import os
import shutil
from collections.abc import Iterable, Mapping

from ..errors import AgentUnavailable
from ..settings import Settings
from ..wire.child import Command

INHERITED = (
    *("HOME", "PATH", "SHELL", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
)
"""The only variables that every agent inherits from the host."""


def environment(settings: Settings, also_inherited: Iterable[str] = ()) -> dict[str, str]:
    names = (*INHERITED, *also_inherited)
    return {name: os.environ[name] for name in names if name in os.environ} | dict(settings.env)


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
        )
    return Command([found, *arguments], env, settings.workspace)
