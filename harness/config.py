"""Reads a TOML file into an agent, its `Settings` and the table for `acp-harness serve`."""

import contextlib
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import attrs

from . import checks, servers
from .policy import Policy, Preset, Rule
from .servers import HttpServer, McpServer, StdioServer
from .settings import OnUnsupported, Pool, Provider, Settings, StrPath

FORMAT_VERSION = 1
PERMISSIONS = get_args(Preset)

_FUNCTIONS = ("mcp_auth", "tools", "on_question", "observer")  # A file cannot hold these.
_SETTINGS = [name for name in attrs.fields_dict(Settings) if name not in _FUNCTIONS]
_TOP_KEYS = ["version", "agent", "command", *_SETTINGS, "http"]

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?) ?(ms|[smhd]) ?"

T = TypeVar("T", bound=attrs.AttrsInstance)


@attrs.frozen
class Config:
    """What a file holds.

    Attributes:
        agent: An agent's name or its command, if there is either.
        http: The `[http]` table as it was written, for `acp-harness serve` to check.
        path: The file, if there is one.
    """

    agent: str | tuple[str, ...] | None
    settings: Settings
    http: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    path: Path | None = None


def load(
    path: StrPath, defaults: Mapping[str, Any] = {}, overrides: Mapping[str, Any] = {}
) -> Config:
    """Read a config file, whose settings go over `defaults` and under `overrides`.

    Raises:
        ValueError: The file cannot be read, or is wrong. The message names the file and the key.
    """
    file = Path(path).expanduser()
    table = read_toml(file)
    folder = file.absolute().parent
    with within(str(file)):
        if (version := table.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(f"version is {version!r}, and this release reads {FORMAT_VERSION}")
        check_keys(table, _TOP_KEYS)
        http = _table(table.pop("http", {}), "http")
        table = {key: from_env(value, key) for key, value in table.items() if key not in overrides}
        agent = _agent(table.pop("agent", None), table.pop("command", None), folder)
        fields = {key: _setting(key, value, folder) for key, value in table.items()}
        settings = Settings(**{**defaults, **fields})
    return Config(agent, attrs.evolve(settings, **overrides), http, file)


def read_toml(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8: save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{file} is not valid TOML: {error}{_lookalike(text, error)}") from None


def duration(value: object, what: str) -> float:
    """The seconds in a number, or in text such as "90", "30s" or "1h30m"."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if re.fullmatch(r"\d+(\.\d+)?|inf", text):
        value = float(text)
    elif re.fullmatch(f"(?:{_PART})+", text):
        value = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))
    elif type(value) not in (int, float):
        raise ValueError(
            f"{what} must be seconds, or a duration such as '30s', '10m' or '1h30m', not {value!r}"
        )
    return checks.seconds(value, what)


def command(value: Any, folder: Path) -> tuple[str, ...]:
    """An argv whose program, if a path, starts from `folder` and not from the workspace."""
    program, *arguments = servers.argv(value)
    return (_program(program, folder), *arguments)


def from_env(value: Any, key: str) -> Any:
    """`value`, with each `{from_env = "NAME"}` in it replaced by that environment variable."""
    if isinstance(value, list):
        return [from_env(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(re.sub("[_-]", "", name.lower()) == "fromenv" for name in value):
        return {name: from_env(item, f"{key}.{name}") for name, item in value.items()}
    with within(key):
        check_keys(value, ["from_env", "prefix"])
        name = checks.text(value["from_env"], "from_env")
        if not name.isidentifier():  # It may be the secret itself, so it is not shown.
            raise ValueError("from_env must be the name of an environment variable, with no '$'")
        if not os.environ.get(name):
            raise ValueError(f"the environment variable {name} is not set")
        return checks.text(value.get("prefix", ""), "prefix") + os.environ[name]


def check_keys(table: Iterable[str], known: list[str]) -> None:
    for key in table:
        if key in known:
            continue
        if key in _TOP_KEYS:  # In TOML, a line added at the end lands in the last table.
            raise ValueError(f"{key!r} is not a key here; a setting goes above the first [table]")
        raise ValueError(checks.unknown(key, known, "key"))


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` in front of a `ValueError`'s message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _lookalike(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names a curly quote or a no-break space at an error's place, where it would look right."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii():
            return f", where there is a {unicodedata.name(character, 'strange character').lower()}"
    return ""


def _agent(name: object, argv: object, folder: Path) -> str | tuple[str, ...] | None:
    if argv is None:
        return None if name is None else checks.word(name, "agent")
    if name is not None:
        raise ValueError("agent and command both name the agent: keep one")
    with within("command"):
        return command(argv, folder)


def _setting(key: str, value: Any, folder: Path) -> Any:
    match key, value:
        case "timeout" | "idle_timeout" | "cancel_grace" | "start_timeout", _:
            return duration(value, key)
        case "workspace" | "state_dir", _:
            return folder / os.path.expanduser(checks.word(value, key))
        case "executable", str():
            return _program(value, folder)
        case "provider", dict():
            return _build(Provider, value, key)
        case "pool", _:
            return _build(Pool, value, key, durations=("session_ttl", "process_ttl"))
        case "mcp_servers", _:
            return [_server(name, each, folder) for name, each in _table(value, key).items()]
        case "permissions", dict():
            return _policy(value)
        case "permissions", _:
            return _choice(value, PERMISSIONS, key)
        case "on_unsupported", _:
            return _choice(value, get_args(OnUnsupported), key)
    return value


def _policy(table: dict[str, Any]) -> Policy:
    with within("permissions"):
        check_keys(table, list(attrs.fields_dict(Policy)))
        base = _choice(table.get("base", Policy().base), PERMISSIONS, "base")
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
    with within(key):
        fields = attrs.fields_dict(StdioServer) | attrs.fields_dict(HttpServer)
        check_keys(table, [field for field in fields if field != "name"])
        if ("command" in table) == ("url" in table):
            raise ValueError("give either command or url")
        if "command" in table:
            table["command"] = command(table["command"], folder)
    kind = HttpServer if "url" in table else StdioServer
    return _build(kind, table | {"name": name}, key)  # type: ignore[return-value]


def _build(kind: type[T], value: object, key: str, durations: Iterable[str] = ()) -> T:
    table = _table(value, key)
    with within(key):
        check_keys(table, list(attrs.fields_dict(kind)))
        timed = {name: duration(table[name], name) for name in durations if name in table}
        return kind(**table | timed)


def _table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be a table, not {type(value).__name__}")
    return value


def _program(name: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(name)) if "/" in name else name
