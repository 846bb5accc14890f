"""Who is calling."""

import hashlib
import hmac
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Self, TypeAlias

import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from .._util import checks, toml
from .._util.aliases import StrPath

Authenticate: TypeAlias = Callable[[Request], Awaitable[str | None]]
"""Returns the caller's name, or None for a stranger. It may raise an `HTTPException`."""

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def unauthorized(why: str) -> HTTPException:
    return HTTPException(401, why, {"WWW-Authenticate": "Bearer"})


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


async def host_user(request: Request) -> str | None:
    """The `identity` of the user whom the host app's `AuthenticationMiddleware` found."""
    await trio.lowlevel.checkpoint()
    if "user" not in request.scope:
        raise RuntimeError("host_user needs Starlette's AuthenticationMiddleware in the host app")
    return request.user.identity if request.user.is_authenticated else None


class Tokens:
    """Knows each caller by a bearer token, given as `{name: token}`.

    Raises:
        ValueError: There is no caller, a token is malformed, or two callers share one.
    """

    def __init__(self, tokens: Mapping[str, str]) -> None:
        if not tokens:
            raise ValueError('there is no token: add a line such as alice = "TOKEN"')
        self._names: dict[bytes, str] = {}
        for name, token in tokens.items():
            checks.word(name, "a caller's name")
            if isinstance(token, Mapping):
                raise ValueError(
                    'each line must be name = "TOKEN", with no [table] above it, '
                    'and quotes around a name with a dot: "a.smith" = "TOKEN"'
                )
            if not isinstance(token, str) or not re.fullmatch("[!-~]+", token.strip()):
                raise ValueError(f"the token of {name!r} must be ASCII in quotes, with no spaces")
            if (other := self._names.setdefault(_digest(token.strip()), name)) != name:
                raise ValueError(f"{other!r} and {name!r} have the same token")

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a TOML file of `name = "token"` lines. Raises `ValueError` if it cannot."""
        table = toml.read_toml(Path(path).expanduser())
        with checks.within(str(path)):
            return cls(table)

    async def __call__(self, request: Request) -> str | None:
        await trio.lowlevel.checkpoint()
        offered = _digest(bearer_token(request) or "")
        names = [name for known, name in self._names.items() if hmac.compare_digest(known, offered)]
        return names[0] if names else None


def _digest(token: str) -> bytes:
    # Digests have one length, so comparing them does not even tell a token's length.
    return hashlib.sha256(token.encode()).digest()


def refuse_other_sites(request: Request, allowed_hosts: frozenset[str]) -> None:
    """Where no credential is needed, any page in a user's browser could otherwise call."""
    host = request.headers.get("host", "").lower()
    name = re.sub(r":\d+$", "", host).strip("[]")
    own_address, _ = request.scope.get("server") or (None, None)
    # A page can point its own name at this machine, and is then of the same origin.
    if name not in (*LOOPBACK, own_address, *allowed_hosts):
        raise HTTPException(403, "this Host is neither loopback nor in allowed_hosts")
    if request.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        raise HTTPException(403, "the request comes from another Origin")
