"""Reads a command's words: its options, and the paths that the others stand for."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import attrs

from .access import Places
from .shell import Step, Unreadable, Word, path_of

_MOST_NAMES = 20_000
_MOST_PATHS = 2000
_LONGEST_PATH = 4096


@attrs.define
class Arguments:
    """A command's words, sorted as `getopt` would.

    Attributes:
        options: Each option's name, with its value if it has one.
        unknown: The options that are not on the list, abbreviations included.
        late: The values of options that follow an operand. To macOS's tools, those are operands.
        before_dashes: How many operands came before a `--`, if there was one.
    """

    options: list[tuple[str, Word | None]] = attrs.Factory(list)
    operands: list[Word] = attrs.Factory(list)
    unknown: list[str] = attrs.Factory(list)
    late: list[Word] = attrs.Factory(list)
    before_dashes: int | None = None

    def has(self, names: str) -> bool:
        return any(name in names.split() for name, _ in self.options)

    def values(self, names: str) -> tuple[str, ...]:
        return tuple(value or "" for name, value in self.options if name in names.split())


def parse(words: Sequence[Word], listed: str) -> Arguments:
    """Sort words by a list of options.

    On the list, `-x=` takes a value, `-x?` may have one attached, and `-#` stands for `-20`.
    """
    takes = {each.rstrip("=?"): each[-1] for each in listed.split()}
    found, rest = Arguments(), iter(words)
    for word in rest:
        if word == "--":
            found.before_dashes = len(found.operands)
            found.operands += rest
        elif word == "-" or not word.startswith("-"):
            found.operands.append(word)
        elif "-#" in takes and re.fullmatch("-[0-9]+", word):
            found.options.append((word, None))
        else:
            for name, attached in _options(word, takes):
                value = None if attached is None else Word(attached)
                if name not in takes or (value is not None and takes[name] not in "=?"):
                    found.unknown.append(name)
                    continue
                if value is None and takes[name] == "=":
                    value = next(rest, Word())
                    found.late += [value] if found.operands else []
                    if value.is_pattern:  # It could become several words.
                        found.unknown.append(f"{name} {value}, without quotes,")
                found.options.append((name, value))
    return found


def _options(word: str, takes: dict[str, str]) -> Iterable[tuple[str, str | None]]:
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        yield name, value if equals else None
        return
    for at, letter in enumerate(word[1:], 2):
        if takes.get(f"-{letter}") in ("=", "?"):
            yield f"-{letter}", word[at:] or None
            return
        yield f"-{letter}", None


def paths(words: Iterable[Word], step: Step, places: Places) -> tuple[str, ...]:
    """Every path that these words could stand for. Raises `Unreadable`."""
    found = []
    for word in words:
        for folder in sorted(step.folders):
            found.append(path_of(word, folder, places.home))
            found += matches(word, folder, places)
        if len(found) > _MOST_PATHS or len(word) > _LONGEST_PATH:
            raise Unreadable("it names too many paths, or too long a one")
    return tuple(dict.fromkeys(found))


def matches(word: Word, folder: str, places: Places) -> list[str]:
    """The paths that the shell could put in a pattern's place, and maybe a few more."""
    if not word.is_pattern:
        return []
    if "[" in word or "**" in word:  # Shells differ on these.
        raise Unreadable(f"the shell would expand {word[:40]!r}: put it in quotes")
    found = [places.home if word.in_home else "" if word.startswith("/") else folder]
    looked_at = 0
    for part in filter(None, word[word.in_home :].split("/")):
        pattern = part.replace("?", "*")  # In some locales, it stands for a byte.
        if "*" not in pattern:
            found = [f"{each}/{part}" for each in found]
            continue
        parents, found = found, []
        for parent in parents:
            names = _names(places.local(f"{parent}/"))
            if (looked_at := looked_at + len(names)) > _MOST_NAMES:
                raise Unreadable(f"{word[:40]!r} covers over {_MOST_NAMES} names")
            shown = (name for name in names if part[0] == "." or name[0] != ".")
            found += [f"{parent}/{name}" for name in shown if fnmatchcase(name, pattern)]
    if any(path.startswith(f"{folder}/-") for path in found):
        raise Unreadable(f"{word[:40]!r} matches a name that would be taken for an option")
    return found


def _names(folder: str | None) -> list[str]:
    try:
        return [".", "..", *os.listdir(folder)] if folder else []
    except OSError:
        return []
