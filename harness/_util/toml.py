"""Reads TOML files that people write, with errors that name the place and the fix."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import checks, own_files


def read_toml(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
        own_files.remember(file)
        return tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8: save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{file} is not valid TOML: {error}{_lookalike(text, error)}") from None


def from_env(value: Any, key: str) -> Any:
    """`value`, with each `{from_env = "NAME"}` in it replaced by that environment variable."""
    if isinstance(value, list):
        return [from_env(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(re.sub("[_-]", "", name.lower()) == "fromenv" for name in value):
        return {name: from_env(item, f"{key}.{name}") for name, item in value.items()}
    with checks.within(key):
        check_keys(value, ["from_env", "prefix"])
        name = checks.text(value["from_env"], "from_env")
        if not name.isidentifier():  # It may be the secret itself, so it is not shown.
            raise ValueError("from_env must be the name of an environment variable, with no '$'")
        if not os.environ.get(name):
            raise ValueError(f"the environment variable {name} is not set")
        return checks.text(value.get("prefix", ""), "prefix") + os.environ[name]


def check_keys(table: Iterable[str], known: list[str], top_keys: Iterable[str] = ()) -> None:
    for key in table:
        if key in known:
            continue
        if key in top_keys:  # In TOML, a line added at the end lands in the last table.
            raise ValueError(f"{key!r} is not a key here; a setting goes above the first [table]")
        raise ValueError(checks.unknown(key, known, "key"))


def _lookalike(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names a curly quote or a no-break space at an error's place, where it would look right."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii():
            return f", where there is a {unicodedata.name(character, 'strange character').lower()}"
    return ""
