"""Reads a shell line into the commands that it would run.

Only what sh, bash and zsh all read alike is understood. Anything else is `Unreadable`.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence

import attrs

LONGEST_LINE = 128 * 1024  # Linux passes no longer argument to a shell.
_MOST_COMMANDS = 100
_MOST_FOLDERS = 16
_DEEPEST_WRAPPER = 3

_END = r"(?=[ \t\n;&|]|\Z)"
_PIECE = r"""
    (?P<bare>(?:[^\s\x00-\x1f'"\\`$;&|<>(){}!\#]|(?<=[@^])\{[\w-]*\}|(?<=[\w^])[\#!])++)
  | '(?P<single>[^'\x00]*+)(?<!\\)'
  | "(?P<double>(?:[^"\\`$\x00]|\\[^\n\x00]|\$(?=["|) /]))*+)"
  | \\(?P<escaped>[ -~])
"""
_PIECES = re.compile(_PIECE, re.VERBOSE)
_UNNAMED_PIECE = re.sub(r"\?P<\w+>", "?:", _PIECE)
_TOKEN = re.compile(
    rf"""
    (?P<space>[ \t]+|\#[^\n]*)
  | (?P<silence>(?:[12]?>&[12]|[12]?>>?[ ]*/dev/null){_END})
  | (?P<operator>&&|\|\||[;\n]|\|(?!&))
  | (?P<word>(?:{_UNNAMED_PIECE})++){_END}
    """,
    re.VERBOSE,
)
_SHELL = re.compile(r"((/usr(/local)?|/opt/homebrew)?/bin/)?(ba|z|da)?sh")
_SHELL_OPTIONS = (["-c"], ["-lc"], ["-l", "-c"], ["--login", "-c"])


class Unreadable(Exception):
    """What this would do cannot be told. The message says why, for the model."""


class Word(str):
    """A word without its quotes.

    Attributes:
        is_pattern: Whether the shell would put the names of files in its place.
        in_home: Whether its first character stands for the home folder.
    """

    is_pattern = False
    in_home = False


@attrs.frozen
class Step:
    """One command of a line.

    Attributes:
        folders: Every folder that it might start in, since a `cd` can fail or be skipped.
        is_fed: Whether it reads the output of the command before it.
        wrappers: The words of each `sh -c` that it is inside.
    """

    words: tuple[Word, ...]
    folders: frozenset[str]
    is_fed: bool = False
    wrappers: tuple[tuple[Word, ...], ...] = ()


def steps(line: str, folder: str, home: str) -> list[Step]:
    """The commands of a line that starts in a folder. Raises `Unreadable`."""
    if len(line) > LONGEST_LINE:
        raise Unreadable(f"the line is over {LONGEST_LINE // 1024} KiB")
    found: list[Step] = []
    for step in _steps(line, frozenset([folder]), home, ()):
        found.append(step)
        if len(found) > _MOST_COMMANDS:
            raise Unreadable(f"the line has over {_MOST_COMMANDS} commands")
    if not found:
        raise Unreadable("the line has no command")
    return found


def path_of(word: Word, folder: str, home: str) -> str:
    return home + word[1:] if word.in_home else posixpath.join(folder, word)


def _steps(
    line: str, folders: frozenset[str], home: str, wrappers: tuple[tuple[Word, ...], ...]
) -> Iterator[Step]:
    # Where the shell may be if the last command succeeded, and if it failed.
    succeeded, failed = folders, frozenset[str]()
    for before, words, after in _commands(line):
        if before == "&&":
            folders, succeeded = succeeded, frozenset()
        elif before == "||":
            folders, failed = failed, frozenset()
        elif before != "|":
            folders, succeeded, failed = succeeded | failed, frozenset(), frozenset()
        failed |= folders
        if words[0] != "cd":
            succeeded |= folders
        elif "|" in (before, after) or len(words) != 2 or not _is_plain_folder(words[1]):
            raise Unreadable("`cd` takes one plain folder, and no pipe")
        else:
            # It goes by the path as written where it can, and otherwise through its links.
            targets = {path_of(words[1], each, home) for each in folders}
            succeeded |= targets | set(map(posixpath.normpath, targets))
            if len(succeeded | failed) > _MOST_FOLDERS:
                raise Unreadable("the line changes its folder too often")
        if before != "|" and _is_wrapper(words):
            if len(wrappers) == _DEEPEST_WRAPPER:
                raise Unreadable("the line has too many shells inside each other")
            yield from _steps(words[-1], folders, home, (*wrappers, words))
        else:
            yield Step(words, folders, before == "|", wrappers)


def _is_plain_folder(word: Word) -> bool:
    return bool(word) and not word.is_pattern and not word.startswith(("-", "+"))


def _is_wrapper(words: Sequence[Word]) -> bool:
    if not (_SHELL.fullmatch(words[0]) and list(words[1:-1]) in _SHELL_OPTIONS):
        return False
    line = words[-1]
    return not (line.is_pattern or line.in_home or line.startswith(("-", "+")))


def _commands(line: str) -> Iterator[tuple[str, tuple[Word, ...], str]]:
    """The words of each command, between the operators before and after it."""
    before, words, is_silenced = ";", list[Word](), False
    for kind, text in (*_tokens(line), ("operator", "\n")):
        if kind == "word":
            words.append(_word(text))
        elif kind == "silence":
            is_silenced = True
        elif words:
            yield before, tuple(words), text
            before, words, is_silenced = text, [], False
        elif text != "\n" or is_silenced:
            raise Unreadable("a command is missing")
    if before not in ";\n":
        raise Unreadable(f"no command follows `{before}`")


def _tokens(line: str) -> Iterator[tuple[str | None, str]]:
    at = 0
    while at < len(line):
        if not (token := _TOKEN.match(line, at)):
            raise Unreadable(
                f"{line[at : at + 20]!r} cannot be judged: do without variables, substitutions, "
                "groups, background jobs and redirections to or from a file"
            )
        if token.lastgroup != "space":
            yield token.lastgroup, token[0]
        at = token.end()


def _word(text: str) -> Word:
    plain, bare = [], []
    for piece in _PIECES.finditer(text):
        inside = piece[piece.lastgroup or 0]
        plain.append(re.sub(r'\\([$`"\\])', r"\1", inside) if piece["double"] else inside)
        bare.append(piece["bare"] or "'")
    word, unquoted = Word("".join(plain)), "".join(bare)
    word.is_pattern = bool(re.search(r"[*?[]", unquoted))
    word.in_home = unquoted.partition("/")[0] == "~"
    if re.search(r"^[~=].|[=:]~", unquoted[word.in_home :]):
        raise Unreadable(f"the shell would expand {text[:40]!r}: put it in quotes")
    return word


def rough_commands(line: str) -> Iterator[list[str]]:
    """A guess at the words of each command of any line, and of the code in its quotes.

    A guess is only ever a reason to refuse. `>` is a word of its own.
    """
    text = re.sub(r"""['"\\]""", "", line[:LONGEST_LINE]).replace(">|", ">")
    text = re.sub(r"\$HOME\b|\$\{HOME\}", "~", re.sub(r"\$PWD\b|\$\{PWD\}", ".", text))
    for command in re.split(r"[;&|\n`]|\$\(", text):
        if words := re.findall(r">|[^\s<>(){}\[\],=@]+", command):
            yield words
