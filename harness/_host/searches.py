"""Tells whether a search of a folder could show the text of one file in it.

Where that is unclear, it could. A model's pattern is never run here: each tool has a dialect of
its own, and a pattern can take for ever.
"""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from .access import Search

_LARGEST = 4 * 1024 * 1024
_LONGEST_PATTERN = 1024
_ESCAPE = re.compile(r"\\(.?)", re.DOTALL)
# An optional group, a flag, an escape for a character, or brackets around an alternative.
_UNCLEAR = re.compile(r"\)\+*[?*{]|\([?*]|\0|\[[^|()\n]*[|()\n].*\]", re.DOTALL)
_NOT_LITERAL = re.compile(r"\[.*\]|\w?(\{[^}]*\}?|[?*+])", re.DOTALL)


def looks_in(search: Search, folder: str, file: str) -> bool:
    name = os.path.basename(file)
    if any(
        re.fullmatch(r"(\*\*/)?[\w.*-]+", glob) and _fits(name, glob) for glob in search.skipped
    ):
        return False
    if search.only:
        return any(_may_fit(name, glob) for glob in search.only)
    hidden = [part for part in Path(file).relative_to(folder).parts if part.startswith(".")]
    return not (search.skips_hidden and any(not _is_unhidden(part, file) for part in hidden))


def could_match(search: Search, file: str) -> bool:
    """False only if each alternative of each pattern needs a word that the file lacks."""
    if search.patterns is None:
        return True
    try:
        if os.path.getsize(file) > _LARGEST:
            return True
        text = Path(file).read_bytes().replace(b"\0", b"").decode(errors="replace").casefold()
    except OSError:
        return False
    return any(
        all(word in text for word in words)
        for pattern in search.patterns
        for words in _needed_words(pattern)
    )


def _needed_words(pattern: str) -> list[list[str]]:
    if len(pattern) > _LONGEST_PATTERN:
        return [[]]
    pattern = _ESCAPE.sub(lambda escape: _unescaped(escape[1]), pattern.removeprefix("(?i)"))
    if _UNCLEAR.search(pattern := pattern.replace("(?:", "(")):
        return [[]]
    alternatives = (_NOT_LITERAL.sub(" ", each) for each in re.split(r"[|\n]", pattern))
    return [re.findall(r"[a-z0-9_]+", each.lower()) for each in alternatives]


def _unescaped(character: str) -> str:
    # An escaped operator is an operator in one dialect, and a plain character in the other.
    if character and character in "|()?+{}[]":
        return character
    return "\0" if character.isalnum() and character not in "bBsSwWdD" else "."


def _fits(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob.removeprefix("**/"))


def _may_fit(name: str, glob: str) -> bool:
    if choice := re.fullmatch(r"([^{}]*)\{([^{}]*)\}([^{}]*)", glob):
        return any(_may_fit(name, choice[1] + each + choice[3]) for each in choice[2].split(","))
    if re.search(r"[\s,!(){}\[\\]", glob):
        return True
    return fnmatchcase(name.casefold(), glob.rpartition("/")[2].casefold() or "*")


def _is_unhidden(name: str, file: str) -> bool:
    for folder in Path(file).parents:
        for rules in (".gitignore", ".ignore", ".rgignore", ".git/info/exclude"):
            if os.path.isfile(folder / rules) and os.access(folder / rules, os.R_OK):
                lines = (folder / rules).read_text("utf-8-sig", errors="replace").splitlines()
                if any(line[:1] == "!" and _may_fit(name, line[1:].strip(" /")) for line in lines):
                    return True
    return False
