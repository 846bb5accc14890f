"""`acp-harness serve`: offers an agent over HTTP."""

import argparse
import functools
import inspect
import logging
import os
import re
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .. import Config, Settings, open_client
from .._util import checks, toml
from .._util.groups import open_service_nursery
from . import arguments
from .status import Status, complain, quit_signals
from .text import printable

if TYPE_CHECKING:
    from ..http import Authenticate

_BIND = "127.0.0.1:8000"
_JWT_KEYS = ["jwks_url", "issuer", "audience"]

logger = logging.getLogger("harness")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_agent(parser)
    arguments.add_turn_settings(parser)
    group = parser.add_argument_group("the endpoint")
    group.add_argument("--bind", metavar="HOST:PORT", help=f"default: {_BIND}")
    group.add_argument("--tokens", metavar="FILE", help='TOML, with a name = "token" a caller')
    group.add_argument(
        "--allow-unauthenticated", action="store_true", help="let in callers with no credentials"
    )


async def run(args: argparse.Namespace) -> int:
    try:
        from .. import http
    except ModuleNotFoundError as error:
        complain(f"serve needs its extra ({error}): pip install 'trio-acp-harness[http]'")
        return Status.ERROR

    loaded = arguments.load(args)
    assert loaded.agent
    in_table = functools.partial(checks.within, f"{loaded.path}: http")
    with in_table():
        own_keys = ["bind", "tokens", "jwt", "shutdown_grace"]
        app_keys = list(inspect.signature(http.create_app).parameters)[2:]
        top_keys = ["version", "agent", "command", *attrs.fields_dict(Settings)]
        toml.check_keys(loaded.http, [*own_keys, *app_keys], top_keys)
        table = {key: toml.from_env(value, key) for key, value in loaded.http.items()}
        host, port = _address(table.get("bind", _BIND), "bind")
        grace = checks.seconds(table.get("shutdown_grace", 30), "shutdown_grace")
        authenticate = None if args.tokens else _authenticator(table, loaded)
    if args.bind:
        host, port = _address(args.bind, "--bind")
    if args.tokens:
        authenticate = _tokens(Path(args.tokens), loaded)
    keywords = {key: value for key, value in table.items() if key not in own_keys}
    if args.allow_unauthenticated:
        keywords["allow_unauthenticated"] = True
    if not authenticate and not keywords.get("allow_unauthenticated"):
        raise ValueError(
            "say who may call: --tokens FILE, [http.jwt] in the config, or --allow-unauthenticated"
        )

    _log_to_stderr()
    with trio.open_signal_receiver(signal.SIGINT, *quit_signals()) as signals:
        async with open_client(loaded.agent, loaded.settings) as client:
            with in_table():
                app = http.create_app(client, authenticate=authenticate, **keywords)
            stop = trio.Event()
            serve = functools.partial(http.serve, until=stop.wait, shutdown_grace=grace)
            with trio.CancelScope() as interrupted:
                async with open_service_nursery() as watcher:
                    watcher.start_soon(_watch, signals, stop, interrupted)
                    async with trio.open_nursery() as serving:
                        try:
                            url = await serving.start(serve, app, host, port)
                        except OSError as error:
                            complain(f"cannot listen on {host}:{port}: {error.strerror}")
                            return Status.ERROR
                        logger.info("serving %s on %s", client.runtime_id, url)
    return Status.INTERRUPTED if interrupted.cancel_called else Status.OK


async def _watch(signals: AsyncIterator[int], stop: trio.Event, now: trio.CancelScope) -> None:
    if await anext(signals) != signal.SIGINT:
        logger.info("stopping once the running turns have finished")
        stop.set()
        await anext(signals)
    now.cancel()


def _address(value: object, what: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", str(value).strip(), re.ASCII)
    if not found or int(found[2]) > 65535:
        raise ValueError(f"{what} must be HOST:PORT, such as {_BIND} or [::1]:8000, not {value!r}")
    return found[1].strip("[]"), int(found[2])


def _authenticator(table: dict[str, Any], loaded: Config) -> "Authenticate | None":
    from ..http import Jwt

    match table:
        case {"tokens": _, "jwt": _}:
            raise ValueError("tokens and jwt both say who is calling: keep one")
        case {"tokens": file}:
            assert loaded.path
            file = os.path.expanduser(checks.word(file, "tokens"))
            return _tokens(loaded.path.parent / file, loaded)
        case {"jwt": jwt}:
            if not isinstance(jwt, dict) or set(jwt) != set(_JWT_KEYS):
                raise ValueError(f"jwt must be a table with exactly {', '.join(_JWT_KEYS)}")
            return Jwt(**jwt)
    return None


def _tokens(file: Path, loaded: Config) -> "Authenticate":
    from ..http import Tokens

    tokens = Tokens.load(file)
    if file.expanduser().resolve().is_relative_to(loaded.settings.workspace):
        raise ValueError(
            f"{file} is in the workspace, where any caller could have the agent read it out: "
            "move it, or give the agent another folder with --workspace DIR"
        )
    return tokens


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
