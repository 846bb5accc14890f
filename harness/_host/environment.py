"""The environment of an agent, and of the commands that we run for it."""

import os
from collections.abc import Iterable

from .._values.settings import Settings

INHERITED = (
    *("HOME", "PATH", "SHELL", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
)
"""The only variables that every agent inherits from the host."""


def environment(settings: Settings, also_inherited: Iterable[str] = ()) -> dict[str, str]:
    names = (*INHERITED, *also_inherited)
    return {name: os.environ[name] for name in names if name in os.environ} | dict(settings.env)
