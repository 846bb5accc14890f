"""Tells what the plain commands do to the disk, such as `cat`, `ls` and `rg`."""

import os
import posixpath
import re
import shutil

import attrs

from .access import Access, Places, Search, within
from .shell import Step, Unreadable, Word
from .shell_words import Arguments, matches, parse, paths

# These options neither write, run a program, follow links, wait for more, nor take a file's name.
_MATCHING = """
    -A= -B= -C= -e= -m= -a -b -c -F -H -i -l -n -o -q -s -v -w -x --after-context= --before-context=
    --context= --regexp= --max-count= --count --fixed-strings --with-filename --no-filename --text
    --ignore-case --files-with-matches --files-without-match --line-number --only-matching --quiet
    --invert-match --word-regexp --line-regexp --no-messages --null --line-buffered
"""
_GREP = f"""{_MATCHING} -E -G -P -h -I -L -r --recursive --extended-regexp --perl-regexp --color?
    --colour? --include= --exclude= --exclude-dir= --binary-files="""
_ENDS = "-# -c= -n= -q -v --bytes= --lines= --quiet"
_SHOW_TEXT = {
    "cat": "-A -b -e -E -n -s -t -T -v --number",
    "head": _ENDS,
    "tail": _ENDS,
    "wc": "-c -l -L -m -w --bytes --chars --lines --words",
    "nl": "-b= -n= -s= -v= -w=",
    "cut": "-b= -c= -d= -f= -s",
    "sort": "-b -f -g -h -k= -n -r -s -t= -u -V",
    "uniq": "-c -d -i -u",
    "sed": "-n -E -r",
    "grep": _GREP,
    "egrep": _GREP,
    "fgrep": _GREP,
    "rg": f"""{_MATCHING} -g= -t= -T= -M= -d= -I -N -P -S -U -u -0 -. --glob= --iglob= --type=
        --type-not= --max-columns= --max-depth= --color= --sort= --files --hidden --no-ignore
        --no-ignore-vcs --heading --no-heading --no-line-number --smart-case --case-sensitive
        --multiline --pcre2 --column --vimgrep --json --stats --trim --count-matches --no-config""",
}
_SHOW_NAMES = {
    "ls": """-1 -a -A -d -F -G -h -i -l -n -p -r -R -s -S -t --all --almost-all --color?
        --group-directories-first --human-readable --recursive""",
    "tree": "-a -d -f -F -i -I= -L= -P= --dirsfirst --noreport --gitignore",
    "du": "-a -c -d= -h -k -m -s --max-depth=",
    "stat": "-c= --format=",
}
_FIND = re.compile(
    r"((-(i?name|i?path|i?regex|type|m(ax|in)depth|size|mtime|mmin) _|[!()]"
    r"|-(a|o|and|or|not|empty|prune|print0?)) )*"
)
_FIND_VALUES = re.compile(r"-(i?name|i?path|i?regex|type|m(ax|in)depth|size|mtime|mmin)")
_ADDRESS = r"(\d+|\$|/[^/\\\[\n]*/)"
_SED_PRINT = re.compile(rf"({_ADDRESS}(,({_ADDRESS}|\+\d+))? ?[pq](; ?|\Z))+")
_RG_TYPES = {"rust": "rs", "ruby": "rb", "python": "py"} | {
    name: name for name in ("py", "js", "ts", "go", "java", "c", "cpp", "md", "html", "css")
}


@attrs.frozen
class Effect:
    """What one command does.

    Attributes:
        doubt: Why it may do more than its `accesses` say. Empty if it cannot.
    """

    accesses: tuple[Access, ...] = ()
    doubt: str = ""


def effect(step: Step, places: Places, search_path: str) -> Effect:
    """What a command does, if it is one of the plain ones. Raises `Unreadable`."""
    program, *words = step.words
    name = plain_name(program, places, search_path)
    if name in _SHOW_TEXT or name in _SHOW_NAMES:
        arguments = parse(words, (_SHOW_TEXT | _SHOW_NAMES)[name])
        access = _reading(name, arguments, step, places)
    elif name == "mkdir":
        arguments = parse(words, "-p --parents")
        access = Access("edit", paths(arguments.operands, step, places), names_only=True)
    elif name == "find":
        return _find(words, step, places)
    elif name == "cd":
        return Effect((Access("cd", paths(words, step, places), names_only=True),))
    elif name in ("echo", "pwd", "true") or (name == "printf" and _is_plain_format(words)):
        listed = paths((word for word in words if word.is_pattern), step, places)
        return Effect((Access("read", listed, names_only=True),) if listed else ())
    else:
        raise Unreadable(f"{program[:40]!r} is not an allowed command")
    for word in words:
        for folder in step.folders:
            matches(word, folder, places)  # Or a file's name could become an option.
    return Effect((access,) if access.paths else (), doubt_of(name, arguments))


def plain_name(program: Word, places: Places, search_path: str) -> str:
    """The name of a program of the system's, and "" for one that the workspace could supply."""
    folder, name = posixpath.split(program)
    if folder:
        return name if folder in ("/bin", "/usr/bin") else ""
    folders = (posixpath.join(places.workspace, each) for each in search_path.split(os.pathsep))
    inside = os.pathsep.join(each for each in folders if within(each, places.workspace))
    return "" if inside and shutil.which(name, path=inside) else name


def doubt_of(name: str, arguments: Arguments) -> str:
    for option in arguments.unknown:
        return f"`{name} {option[:40]}` is not among the options known to be harmless"
    return ""


def _reading(name: str, arguments: Arguments, step: Step, places: Places) -> Access:
    operands, search = list(arguments.operands), None
    is_search = name.endswith("grep") or name == "rg"
    names_only = name in _SHOW_NAMES or arguments.has("--files")
    if name == "sed":
        if not (operands and _SED_PRINT.fullmatch(script := operands.pop(0))) or script.is_pattern:
            raise Unreadable("`sed` is allowed only to print lines, as in `sed -n 1,20p FILE`")
    elif name == "uniq" and (operands or arguments.late):
        raise Unreadable("`uniq` is allowed only after a pipe")  # Its second file is its output.
    elif is_search and not names_only:
        patterns = arguments.values("-e --regexp")
        if not patterns and operands:
            patterns = (operands[0],)
            if any(matches(operands[0], folder, places) for folder in step.folders):
                raise Unreadable(f"the shell would expand {operands[0][:40]!r}: put it in quotes")
            del operands[0]
        search = _search(name, arguments, patterns)
    recursive = name in ("rg", "tree", "du") or (
        (is_search or name == "ls") and arguments.has("-R --recursive" + " -r" * is_search)
    )
    recursive |= is_search and bool(arguments.unknown)
    reads_its_input = name == "rg" and step.is_fed and not names_only
    if not operands and (recursive or name == "ls") and not reads_its_input:
        operands = [Word(".")]
    operands += [] if is_search else arguments.late
    files = paths((word for word in operands if word != "/dev/null"), step, places)
    if recursive:
        return Access("search", files, search, names_only)
    return Access("read", files, names_only=names_only)


def _search(name: str, arguments: Arguments, patterns: tuple[str, ...]) -> Search:
    inverted = arguments.unknown or arguments.has("-v --invert-match")
    search = Search(patterns=None if inverted else patterns)
    if name != "rg":
        only, skipped = arguments.values("--include"), arguments.values("--exclude")
        # With both, their order decides.
        return attrs.evolve(search, only=() if skipped else only, skipped=() if only else skipped)
    globs, types = arguments.values("-g --glob"), arguments.values("-t --type")
    if arguments.has("--iglob") or (types and globs) or not set(types) <= set(_RG_TYPES):
        return search
    search = search.within([*globs, *(f"*.{_RG_TYPES[each]}*" for each in types)])
    shows_hidden = arguments.has("--hidden -. -u") or arguments.unknown or search.only
    return attrs.evolve(search, skips_hidden=not shows_hidden)


def _find(words: list[Word], step: Step, places: Places) -> Effect:
    count = next((n for n, word in enumerate(words) if re.match("[-!(]", word)), len(words))
    shape, rest = [], iter(words[count:])
    for word in rest:
        if _FIND_VALUES.fullmatch(word) and (value := next(rest, None)) is not None:
            if any(matches(value, folder, places) for folder in step.folders):
                raise Unreadable(f"the shell would expand {value[:40]!r}: put it in quotes")
            shape.append(f"{word} _ ")
        else:
            shape.append("? " if re.search(r"\s|_", word) else f"{word} ")
    if not _FIND.fullmatch("".join(shape)):
        raise Unreadable("`find` is allowed only to list files, by name, type, size or age")
    folders = paths(words[:count] or [Word(".")], step, places)
    return Effect((Access("search", folders, names_only=True),))


def _is_plain_format(words: list[Word]) -> bool:
    # Other formats, and its options, can set a variable.
    return bool(words and not words[0].is_pattern and not re.search("^-|%[^s]", words[0]))
