"""The variables of each provider: a key is inherited together with those that say where it goes."""

import fnmatch
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs


@attrs.frozen
class Login:
    """One provider's variables, which are inherited all together or not at all.

    Attributes:
        variables: Its keys, addresses and switches. `*` stands for any characters.
        files: Those of them that name a file or folder, which a confined agent must read.
        in_home: Where in the home folder its client keeps tokens, and refreshes them.
    """

    variables: tuple[str, ...]
    files: tuple[str, ...] = ()
    in_home: tuple[str, ...] = ()


ANTHROPIC = Login(("ANTHROPIC_*",))
OPENAI = Login(("OPENAI_*",))
OPENROUTER = Login(("OPENROUTER_*",))
GEMINI = Login(
    ("GEMINI_API_*", "GOOGLE_API_KEY", "GOOGLE_HOST", "GOOGLE_GE*_*", "GOOGLE_VERTEX_BASE_URL")
)
COMMON = (ANTHROPIC, OPENAI, OPENROUTER, GEMINI)

_ADDRESSES = {
    "anthropic": (["ANTHROPIC_API_KEY"], ["ANTHROPIC_BASE_URL", "ANTHROPIC_HOST"]),
    "openai": (["OPENAI_API_KEY"], ["OPENAI_BASE_URL", "OPENAI_API_BASE"]),
    "google": (
        ["GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"],
        ["GOOGLE_GEMINI_BASE_URL", "GOOGLE_HOST"],
    ),
    "openrouter": (["OPENROUTER_API_KEY"], ["OPENROUTER_BASE_URL"]),
}

# These two open much more than a model, so they are only for an agent that is set to use them.
AWS = Login(
    ("AWS_*", "BEDROCK_*"),
    files=(
        *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"),
        *("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ),
    in_home=(".aws",),
)
VERTEX = Login(
    (
        *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_*", "GOOGLE_VERTEX_*", "VERTEX_*"),
        *("GCLOUD_PROJECT", "GCP_PROJECT*", "GCP_LOCATION", "CLOUD_ML_REGION", "CLOUDSDK_CONFIG"),
    ),
    files=("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"),
    in_home=(".config/gcloud",),
)


def clouds(setup: str) -> list[Login]:
    """Those of `AWS` and `VERTEX` that an agent's choice of provider, or its config, names."""
    words = {AWS: "bedrock|sagemaker|anthropic_aws|mantle", VERTEX: "vertex|google_cloud"}
    return [login for login, word in words.items() if re.search(word, setup, re.IGNORECASE)]


def addresses(env: Mapping[str, str]) -> dict[str, str]:
    """Where these variables send each key among them, by provider.

    An agent that reads the key, but has its own name for the address, has to be told.
    """
    return {
        provider: url.rstrip("/")
        for provider, (keys, names) in _ADDRESSES.items()
        if any(map(env.get, keys)) and (url := next(filter(None, map(env.get, names)), None))
    }


def inherited(logins: Iterable[Login]) -> list[str]:
    """The names of the host's variables that belong to these logins."""
    patterns = [pattern for login in logins for pattern in login.variables]
    return [name for pattern in patterns for name in fnmatch.filter(os.environ, pattern)]


def named_files(logins: Iterable[Login], env: Mapping[str, str]) -> list[Path]:
    return [Path(env[name]) for login in logins for name in login.files if env.get(name)]
