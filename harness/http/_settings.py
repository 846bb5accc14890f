"""What an endpoint lets its callers do."""

import re
from collections.abc import Sequence

import attrs

from .._util import checks
from .._util.aliases import Duration


def _max_timeout(value: Duration) -> float:
    return checks.seconds(value, "max_timeout")


def _keep_alive(value: Duration) -> float:
    return checks.seconds(value, "keep_alive")


def _path(value: str) -> str:
    if not re.fullmatch(r"(/[\w.~-]+)*/?", checks.text(value, "path")):
        raise ValueError(f"path must look like '/api/acp', or be empty, not {value!r}")
    return value.rstrip("/")


def _hosts(value: Sequence[str]) -> frozenset[str]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ValueError("allowed_hosts must be a list of host names")
    for host in value:
        if not re.fullmatch(r"[\w.-]+|\[[\da-f:.]+\]", checks.text(host, "a host").lower()):
            raise ValueError(f"allowed_hosts takes names, with no scheme or port, not {host!r}")
    return frozenset(host.lower().strip("[]") for host in value)


@attrs.frozen(kw_only=True)
class EndpointSettings:
    """The keywords of `create_app`, checked."""

    path: str = attrs.field(converter=_path)
    allow_unauthenticated: bool
    allow_request_overrides: bool
    allowed_hosts: frozenset[str] = attrs.field(converter=_hosts)
    max_prompt_chars: int
    max_timeout: float = attrs.field(converter=_max_timeout)
    keep_alive: float = attrs.field(converter=_keep_alive)

    def __attrs_post_init__(self) -> None:
        checks.count(self.max_prompt_chars, "max_prompt_chars", least=1)
        for name in ("allow_unauthenticated", "allow_request_overrides"):
            if not isinstance(value := getattr(self, name), bool):  # "false" would be true.
                raise ValueError(f"{name} must be true or false, not {value!r}")
