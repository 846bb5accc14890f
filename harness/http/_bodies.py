"""Reads and checks what a caller asks for."""

import codecs
import re
from contextlib import aclosing
from typing import Any, NamedTuple

import orjson
import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from .. import Options
from .._util import checks
from ._settings import EndpointSettings

# A mode can widen what the agent may do, so it is the operator's choice, like the model.
OVERRIDES = ("model", "provider", "mode")

_KEYS = ("prompt", "session", "timeout", *OVERRIDES)
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,108}")
_BYTES_PER_CHAR = 12  # A surrogate pair, escaped.
_BYTES_FOR_THE_REST = 4096
_LONGEST_OPTION = 256
_UPLOAD_SECONDS = 30


class Ask(NamedTuple):
    """The body of a request for a turn."""

    prompt: str
    session: str | None
    options: Options


def session_name(value: object) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise HTTPException(
            400,
            "a session's name must be 1 to 109 letters, digits, '.', '_' or '-', "
            "starting with a letter or digit",
        )
    return value


async def read_ask(request: Request, settings: EndpointSettings) -> Ask:
    # A page on another site can send other types with the user's cookies, but not this one.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Content-Type must be application/json")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(415, "Content-Encoding is not supported: send the body as it is")
    body = await _read(request, settings.max_prompt_chars)
    try:
        return _check(orjson.loads(body.removeprefix(codecs.BOM_UTF8)), settings)
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


async def _read(request: Request, max_prompt_chars: int) -> bytearray:
    limit = max_prompt_chars * _BYTES_PER_CHAR + _BYTES_FOR_THE_REST
    too_large = f"the body is over {limit} bytes: a prompt may have {max_prompt_chars} characters"
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, too_large)
    body = bytearray()
    with trio.move_on_after(_UPLOAD_SECONDS):
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > limit:
                    raise HTTPException(413, too_large)
        return body
    raise HTTPException(408, f"the body did not arrive in {_UPLOAD_SECONDS} s")


def _check(body: Any, settings: EndpointSettings) -> Ask:
    if not isinstance(body, dict):
        raise ValueError('the body must be a JSON object, such as {"prompt": "Hello"}')
    for key in body.keys() - _KEYS:
        raise ValueError(checks.unknown(key[:_LONGEST_OPTION], _KEYS, "key"))
    given = {key: value for key, value in body.items() if value is not None}
    prompt = checks.word(given.pop("prompt", ""), "prompt")
    if len(prompt) > settings.max_prompt_chars:
        raise ValueError(
            f"prompt has {len(prompt)} characters, and the limit is {settings.max_prompt_chars}"
        )
    session = session_name(given.pop("session")) if "session" in given else None
    for key, value in given.items():
        if key in OVERRIDES and not settings.allow_request_overrides:
            raise ValueError(f"a request may not choose its {key}: allow_request_overrides is off")
        if isinstance(value, list | dict) or len(str(value)) > _LONGEST_OPTION:
            raise ValueError(f"{key} must be one value of at most {_LONGEST_OPTION} characters")
    if "timeout" in given:
        given["timeout"] = timeout = checks.seconds(given["timeout"], "timeout")
        if timeout > settings.max_timeout:
            raise ValueError(f"timeout is {timeout:g} s, and the limit is {settings.max_timeout:g}")
    return Ask(prompt, session, Options(**given))
