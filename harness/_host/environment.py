"""The environment of an agent, and of the commands that we run for it."""

import os
import re
from collections.abc import Iterable

from .._values.settings import Settings

INHERITED = (
    *("HOME", "PATH", "SHELL", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
)
"""The only variables that every agent inherits from the host."""

_PROVIDER_KEY = re.compile(
    r"(ANTHROPIC|OPENAI|OPENROUTER|GEMINI|GOOGLE|CODEX|OPENCODE|CLAUDE_CODE|AZURE_OPENAI|GROQ|XAI"
    r"|MISTRAL|DEEPSEEK|CEREBRAS|TOGETHER|FIREWORKS|MOONSHOT|LITELLM)"
    r"_(\w+_)?(API_KEY|ADMIN_KEY|O?AUTH_TOKEN|CUSTOM_HEADERS)|AWS_BEARER_TOKEN_BEDROCK"
)


def environment(settings: Settings, also_inherited: Iterable[str] = ()) -> dict[str, str]:
    names = (*INHERITED, *also_inherited)
    return {name: os.environ[name] for name in names if name in os.environ} | dict(settings.env)


def is_provider_key(name: str) -> bool:
    """Whether a variable opens a model, which is the agent's business and not its commands'."""
    return bool(_PROVIDER_KEY.fullmatch(name))


def command_environment(settings: Settings) -> dict[str, str]:
    env, given = environment(settings), settings.provider
    if given and (given.api_key or given.base_url):
        return env  # A key in `env` is then meant for something else.
    return {name: value for name, value in env.items() if not is_provider_key(name)}
