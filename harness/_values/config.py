"""Reads a config file into an agent, the fields of `Settings` and the table for `serve`."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar, get_args

import attrs

from .._util import checks, toml
from .._util.toml import from_env, read_toml
from .keywords import OnUnsupported, SettingsKeywords
from .policy import Policy, Preset, Rule
from .pool import Pool
from .provider import Provider
from .sandbox import Sandbox
from .servers import HttpServer, McpServer, StdioServer

FORMAT_VERSION = 1

_PRESETS = get_args(Preset)
_FUNCTIONS = ("mcp_auth", "tools", "on_question", "observer")  # A file cannot hold these.
_SETTINGS = [name for name in SettingsKeywords.__annotations__ if name not in _FUNCTIONS]
TOP_KEYS = ["version", "agent", "command", *_SETTINGS, "http"]

T = TypeVar("T", bound=attrs.AttrsInstance)


def read(
    file: Path, skipped: Collection[str]
) -> tuple[str | tuple[str, ...] | None, dict[str, Any], dict[str, Any]]:
    """The file's agent, its settings less the `skipped` ones, and its `[http]` table."""
    table = read_toml(file)
    folder = file.absolute().parent
    with checks.within(str(file)):
        if (version := table.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(f"version is {version!r}, and this release reads {FORMAT_VERSION}")
        check_keys(table, TOP_KEYS)
        http = _table(table.pop("http", {}), "http")
        table = {key: from_env(value, key) for key, value in table.items() if key not in skipped}
        agent = _agent(table.pop("agent", None), table.pop("command", None), folder)
        return agent, {key: _setting(key, value, folder) for key, value in table.items()}, http


def check_keys(table: dict[str, Any], known: list[str]) -> None:
    toml.check_keys(table, known, TOP_KEYS)


def _agent(name: object, argv: object, folder: Path) -> str | tuple[str, ...] | None:
    if argv is None:
        return None if name is None else checks.word(name, "agent")
    if name is not None:
        raise ValueError("agent and command both name the agent: keep one")
    with checks.within("command"):
        return checks.command(argv, folder)


def _setting(key: str, value: Any, folder: Path) -> Any:
    match key, value:
        case "workspace" | "state_dir", _:
            return folder / os.path.expanduser(checks.word(value, key))
        case "executable", str():
            return checks.command([value], folder)[0]
        case "provider", dict():
            return _build(Provider, value, key)
        case "sandbox", dict():
            return _sandbox(value, folder)
        case "sandbox", _ if not isinstance(value, bool):
            raise ValueError("sandbox must be true, false, or a table of read and write")
        case "pool", _:
            return _build(Pool, value, key)
        case "mcp_servers", _:
            return [_server(name, each, folder) for name, each in _table(value, key).items()]
        case "permissions", dict():
            return _policy(value)
        case "permissions", _:
            return _choice(value, _PRESETS, key)
        case "on_unsupported", _:
            return _choice(value, get_args(OnUnsupported), key)
    return value


def _sandbox(table: dict[str, Any], folder: Path) -> Sandbox:
    paths = {}
    with checks.within("sandbox"):
        check_keys(table, list(attrs.fields_dict(Sandbox)))
        for key, listed in table.items():
            if not isinstance(listed, list):
                raise ValueError(f'{key} must be a list of paths, such as ["~/data"]')
            paths[key] = [folder / os.path.expanduser(checks.word(each, key)) for each in listed]
        return Sandbox(**paths)


def _policy(table: dict[str, Any]) -> Policy:
    with checks.within("permissions"):
        check_keys(table, list(attrs.fields_dict(Policy)))
        base = _choice(table.get("base", Policy().base), _PRESETS, "base")
        return Policy(base, allow=_rules(table, "allow"), deny=_rules(table, "deny"))


def _rules(table: dict[str, Any], key: str) -> list[Rule]:
    if not isinstance(rules := table.get(key, []), list):
        raise ValueError(f'{key} must be a list of rules, such as [{{ command = "git diff" }}]')
    return [_build(Rule, rule, f"{key} rule {number}") for number, rule in enumerate(rules, 1)]


def _choice(value: Any, choices: tuple[str, ...], key: str) -> Any:
    if value not in choices:
        raise ValueError(f"{key}: {checks.unknown(str(value), choices, 'value')}")
    return value


def _server(name: str, value: object, folder: Path) -> McpServer:
    key = f"mcp_servers.{name}"
    table = _table(value, key)
    with checks.within(key):
        fields = attrs.fields_dict(StdioServer) | attrs.fields_dict(HttpServer)
        check_keys(table, [field for field in fields if field != "name"])
        if ("command" in table) == ("url" in table):
            raise ValueError("give either command or url")
        if "command" in table:
            table["command"] = checks.command(table["command"], folder)
    kind = HttpServer if "url" in table else StdioServer
    return _build(kind, table | {"name": name}, key)  # type: ignore[return-value]


def _build(kind: type[T], value: object, key: str) -> T:
    table = _table(value, key)
    with checks.within(key):
        check_keys(table, list(attrs.fields_dict(kind)))
        return kind(**table)


def _table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be a table, not {type(value).__name__}")
    return value
