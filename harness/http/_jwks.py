"""Callers who bring a JWT."""

import math
from urllib.parse import urlsplit

import jwt
import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from .._util import checks
from ._callers import LOOPBACK, bearer_token, unauthorized
from ._exchange import logger

_FETCH_SECONDS = 5
_RETRY_SECONDS = 10  # Anyone can name an unknown key, so this bounds the load on the issuer.
_FRESH_SECONDS = 300
_USABLE_SECONDS = 3600  # While the issuer is down.


class Jwt:
    """Knows each caller by the `sub` of a bearer JWT, checked against the issuer's public keys.

    The keys are fetched on first use, after five minutes, and when a token names an unknown one.

    Raises:
        ValueError: An argument is empty, or `jwks_url` is neither HTTPS nor on loopback.
    """

    def __init__(self, *, jwks_url: str, issuer: str, audience: str) -> None:
        parts = urlsplit(checks.http_url(jwks_url))
        if parts.scheme != "https" and parts.hostname not in LOOPBACK:
            raise ValueError("jwks_url must start with https://, unless it is on loopback")
        self._url = jwks_url
        self._issuer = checks.word(issuer, "issuer")
        self._audience = checks.word(audience, "audience")
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = trio.Lock()

    async def __call__(self, request: Request) -> str | None:
        await trio.lowlevel.checkpoint()
        if not (token := bearer_token(request)):
            return None
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key,
                [key.algorithm_name],
                issuer=self._issuer,
                audience=self._audience,
                # A new token's `iat` is in the future if the issuer's clock is a little ahead.
                options={"require": ["exp", "sub"], "verify_iat": False},
            )
            return checks.word(claims["sub"], "sub")
        except (jwt.PyJWTError, ValueError) as error:
            raise unauthorized(f"the token is not valid: {error}") from None

    async def _key(self, id: str | None) -> jwt.PyJWK:
        age = trio.current_time() - self._fetched_at
        # One request refreshes old keys, and the others go on with them meanwhile.
        refresh = age > _FRESH_SECONDS and not self._fetching.locked()
        if refresh or age > _USABLE_SECONDS or id not in self._keys:
            async with self._fetching:
                if trio.current_time() > self._tried_at + _RETRY_SECONDS:
                    await self._fetch()
                    self._tried_at = trio.current_time()
        if trio.current_time() > self._fetched_at + _USABLE_SECONDS:
            why = "the issuer's keys cannot be fetched"
            raise HTTPException(503, why, {"Retry-After": str(_RETRY_SECONDS)})
        if id not in self._keys:
            raise jwt.InvalidTokenError("the issuer has no key with its kid")
        return self._keys[id]

    async def _fetch(self) -> None:
        import httpx

        try:
            with trio.fail_after(_FETCH_SECONDS):
                async with httpx.AsyncClient() as http:
                    response = await http.get(self._url)
            if not response.is_success or not isinstance(document := response.json(), dict):
                raise ValueError(f"status {response.status_code}, and no key set")
            keys = jwt.PyJWKSet.from_dict(document).keys
        except (httpx.HTTPError, jwt.PyJWTError, ValueError, trio.TooSlowError) as error:
            logger.error("fetching jwks_url failed: %r", error)
            return
        # Whoever can read a symmetric key could sign with it.
        usable = [key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"]
        self._keys = {key.key_id: key for key in usable}
        if len(usable) == 1:
            self._keys[None] = usable[0]  # A token need not name the only key.
        self._fetched_at = trio.current_time()
