"""Keeps credentials out of what an agent says back to us."""

import re
from collections.abc import Iterator, Mapping
from secrets import token_hex
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from .servers import HttpServer
from .settings import Settings

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|AUTH|CREDENTIAL", re.IGNORECASE)
_SHORTEST = 5  # Masking "1" or "true" would garble every message and hide nothing.
_SHORTEST_UNNAMED = 12
_ROUTE = re.compile("mcp-[0-9a-f]{48}")


def new_route() -> str:
    """An unguessable URL path. It is masked by its shape, so that none has to be remembered."""
    return f"/mcp-{token_hex(24)}"


class Secrets:
    """The secret strings of a client. Calling it masks them in a text or any JSON value."""

    def __init__(self, settings: Settings) -> None:
        self._known: list[str] = []
        self.add(*_given(settings))

    @property
    def known(self) -> tuple[str, ...]:
        """The secrets, longest first. Routes are not among them."""
        return tuple(self._known)

    def add(self, *secrets: str) -> None:
        # Longest first, so that a secret inside another does not leave the rest showing.
        known = {*self._known, *(secret for secret in secrets if len(secret) >= _SHORTEST)}
        self._known = sorted(known, key=len, reverse=True)

    def add_variables(self, env: Mapping[str, str]) -> None:
        self.add(*(value for name, value in env.items() if _SECRET_NAME.search(name)))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self._known:
                value = value.replace(secret, "***")
            return _ROUTE.sub("***", value)
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return value


def _given(settings: Settings) -> Iterator[str]:
    yield from _in_env(settings.env)
    if provider := settings.provider:
        yield provider.api_key or ""
        yield from in_request(provider.base_url or "", provider.headers)
    for server in settings.mcp_servers:
        if isinstance(server, HttpServer):
            yield from in_request(server.url, server.headers)
        else:
            yield from _in_env(server.env)


def _in_env(env: Mapping[str, str]) -> Iterator[str]:
    for name, value in env.items():
        if _SECRET_NAME.search(name) or (len(value) >= _SHORTEST_UNNAMED and value[0] != "/"):
            yield value


def in_request(url: str, headers: Mapping[str, str]) -> Iterator[str]:
    """The parts of a URL and its headers that may be credentials."""
    parts = urlsplit(url)
    yield parts.password or ""
    yield from (value for _, value in parse_qsl(parts.query))
    yield from (pair.partition("=")[2] for pair in parts.query.split("&"))  # Still encoded.
    for value in headers.values():
        yield value.rpartition(" ")[2]
        yield from (pair.partition("=")[2].strip('" ') for pair in re.split("[;,]", value))
