"""Guesses which paths a command touches, where that cannot be told.

A guess only ever refuses. It keeps a model from a protected path that it names outright, and
stops no script: that takes a sandbox.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from . import shell
from .access import Access, Places
from .shell import Step, Unreadable, Word
from .shell_words import paths

_CHANGERS = re.compile(
    r"cp|mv|ln|tee|touch|rm|rmdir|mkdir|chmod|install|dd|rsync|truncate|patch|-[a-z]*i|--output"
    r"|--in-place|.*\.(write|append|mkdir|makedirs|symlink|rename|copy)\w*"
)
_EXCLUDING = re.compile(r"--(exclude|ignore)[\w-]*|-i?path|-i?name")
_MOST_GUESSES = 1000


def guesses(line: str, folders: Iterable[str], places: Places) -> tuple[Access, ...]:
    """What the words of any line suggest that it reads or changes."""
    read: list[str] = []
    changed: list[str] = []
    for word, step, is_read, is_changed in islice(_suspects(line, folders, places), _MOST_GUESSES):
        with suppress(Unreadable):
            named = paths([_loose(word), _loose(word.rpartition(":")[2])], step, places)
            read += [p for p in named if is_read and os.path.lexists(places.local(p) or "")]
            changed += named if is_changed else ()
        if len(read) + len(changed) > 4 * _MOST_GUESSES:
            break
    found = (Access("read", tuple(read)), Access("edit", tuple(changed)))
    return tuple(access for access in found if access.paths)


def _suspects(
    line: str, folders: Iterable[str], places: Places
) -> Iterator[tuple[str, Step, bool, bool]]:
    """Each word, where it is said, and whether it might be read and might be changed."""
    starts, seen = frozenset(folders), set[tuple[str, bool, bool]]()
    passes_on = any(sign in line for sign in ("|", "`", "("))
    for words in shell.rough_commands(line):
        if words[0] == "cd" and len(words) > 1 and len(starts) < 8:
            starts |= {shell.path_of(_loose(words[1]), each, places.home) for each in starts}
        changes = any(map(_CHANGERS.fullmatch, map(posixpath.basename, words)))
        changes |= "open" in words and not {"w", "wb", "a", "ab"}.isdisjoint(words)
        only_says = words[0] in ("echo", "printf") and not passes_on
        for before, word in zip(["", *words], words, strict=False):
            if only_says and before != ">":
                continue
            uses = (before != ">", changes or before == ">")
            if (word, *uses) not in seen and not _EXCLUDING.fullmatch(before) and len(word) < 1024:
                seen.add((word, *uses))
                yield word, Step((), starts), *uses
        if _sets_git_config(words):
            yield ".git/config", Step((), frozenset([places.workspace])), False, True


def _sets_git_config(words: list[str]) -> bool:
    if "config" not in words or posixpath.basename(words[0]) != "git":
        return False
    rest = [word for word in words[words.index("config") + 1 :] if not word.startswith("-")]
    return len(rest) > 1 and rest[0] not in ("get", "user.name", "user.email")


def _loose(text: str) -> Word:
    word = Word(text)
    word.is_pattern, word.in_home = "*" in text or "?" in text, text.partition("/")[0] == "~"
    return word
