"""Checks of arguments. Each raises a `ValueError` that names the cause and the fix."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import attrs

T = TypeVar("T", bound=attrs.AttrsInstance)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"\d+(?:\.\d+)?"
_PART = rf"({_NUMBER}) ?(ms|[smhd]) ?"
_ISO_8601 = rf"p({_NUMBER}d)?(?:t({_NUMBER}h)?({_NUMBER}m)?({_NUMBER}s)?)?"


def seconds(value: object, what: str, *, zero: bool = False) -> float:
    """The seconds in a number, a `timedelta`, or text such as "90", "1h30m" or "PT30S"."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str):
        number = _written_seconds(value.strip().lower())
    if isinstance(number, bool) or not isinstance(number, int | float) or math.isnan(number):
        raise ValueError(
            f"{what} must be seconds, or a duration such as '30s', '10m' or '1h30m', not {value!r}"
        )
    if number < 0 or (number == 0 and not zero):
        raise ValueError(f"{what} must be {'0 or more' if zero else 'above 0'}, not {value!r}")
    return float(number)


def _written_seconds(text: str) -> float | None:
    if re.fullmatch(f"{_NUMBER}|inf", text):
        return float(text)
    if iso := re.fullmatch(_ISO_8601, text):
        text = "".join(iso.groups(""))
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))
    return None


def count(value: object, what: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return value


def text(value: object, what: str) -> str:
    """A string that can be sent. The value stays out of the message: it may be a secret."""
    if not isinstance(value, str):
        raise ValueError(f"{what} must be a string, not {type(value).__name__}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{what} is not valid Unicode: it has a lone surrogate at index {error.start}"
            ) from None
    return value


def word(value: object, what: str) -> str:
    checked = text(value, what)
    if not checked.strip():
        raise ValueError(f"{what} must not be empty")
    return checked


def path(value: object, what: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"{what} must be a path, not {value!r}")
    return Path(text(os.path.realpath(os.path.expanduser(value)), what))


def strings(value: object, what: str) -> dict[str, str]:
    """Environment variables or headers."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must map names to strings, not be a {type(value).__name__}")
    for name, item in value.items():
        if "=" in word(name, f"a name in {what}") or "\0" in name + text(item, f"{what}[{name!r}]"):
            raise ValueError(f"{what}[{name!r}] has a NUL character, or '=' in its name")
    return dict(value)


def headers(value: object, what: str) -> dict[str, str]:
    checked = strings(value, what)
    for name, item in checked.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or re.search(r"[\r\n]", item):
            raise ValueError(f"{what}[{name!r}] is not a valid HTTP header")
    return checked


def session_name(value: object) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise ValueError(
            f"bad session name {value!r:.140}: use 1 to 128 letters, digits, '.', '_' or '-', "
            "starting with a letter or digit"
        )
    return value


def principal(value: object) -> str | None:
    return None if value is None else word(value, "principal")


def evolve(values: T, changes: Mapping[str, object], what: str) -> T:
    """`attrs.evolve`, where an unknown name is a `ValueError` that suggests the right one."""
    known = attrs.fields_dict(type(values))
    for name in changes.keys() - known.keys():
        raise ValueError(unknown(name, known, what))
    return attrs.evolve(values, **changes)  # type: ignore[misc]


def unknown(name: str, known: Iterable[str], what: str) -> str:
    import difflib

    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(known)}"
    return f"unknown {what} {name!r}: {hint}"


def argv(value: Sequence[str | os.PathLike[str]]) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise ValueError("a command must be a list of the program and its arguments")
    parts = tuple(
        text(os.fspath(part) if isinstance(part, os.PathLike) else part, "an argument")
        for part in value
    )
    if not parts[0] or any("\0" in part for part in parts):
        raise ValueError("a command needs a program, and cannot hold a NUL character")
    return parts


def http_url(value: str) -> str:
    parts = urlsplit(text(value, "a URL"))
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("a URL must start with http:// or https:// and name a host")
    return value


def command(value: Any, folder: Path) -> tuple[str, ...]:
    """An argv whose program, if a path, starts from `folder` and not from the workspace."""
    program, *arguments = argv(value)
    return (str(folder / os.path.expanduser(program)) if "/" in program else program, *arguments)


def is_word(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    """An attrs validator for an optional word."""
    if value is not None:
        word(value, field.name)


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` in front of a `ValueError`'s message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
