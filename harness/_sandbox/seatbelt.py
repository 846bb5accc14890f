"""Confines with Seatbelt, which macOS has built in."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._transport.child import Confinement
from . import backends
from .reach import Access, Reach, inherited, parents

_PROGRAM = "/usr/bin/sandbox-exec"

# Of the rules that match, the last one wins.
_PREAMBLE = """\
(version 1)
(allow default)
(deny appleevent-send lsopen job-creation)
(deny signal process-info*)
(allow signal process-info* (target same-sandbox))
(deny file-read* file-write*)
(allow file-read-metadata)
(allow file-read* (literal "/") (subpath "/dev"))
(allow file-write* (regex #"^/dev/(null|zero|ptmx|dtracehelper|tty(s[0-9]+)?|fd/[0-9]+)$"))
"""
_RULES = {
    Access.NONE: "(deny file-read* file-write* (subpath {0}))",
    Access.READ: "(allow file-read* (subpath {0}))\n(deny file-write* (subpath {0}))",
    Access.WRITE: "(allow file-read* file-write* (subpath {0}))",
}


class Seatbelt(backends.Backend):
    name = "seatbelt"
    hides = True

    def blocks(self) -> bool:
        reach = Reach()
        reach.grant("/", Access.READ)
        reach.limit(backends.__file__, Access.NONE)
        wrapper = [_PROGRAM, "-p", profile(reach)]
        return backends.reads_only_the_first(wrapper, __file__, backends.__file__)

    @contextmanager
    def confinement(self, reach: Reach, cwd: str, private: str) -> Iterator[Confinement]:
        reach.grant(private, Access.WRITE)
        yield Confinement(self.name, around_agent=[_PROGRAM, "-p", profile(reach)], private=private)


def profile(reach: Reach) -> str:
    rules = reach.rules()
    lines = [f"(allow file-read* (literal {_quoted(each)}))" for each in sorted(reach.listed)]
    lines += [_RULES[access].format(_quoted(path)) for path, access in rules.items()]
    # A protected path would come free if a folder above it were renamed.
    pinned = {
        folder
        for path, access in rules.items()
        if access < inherited(rules, path)
        for folder in parents(path)
    }
    lines += [f"(deny file-write-unlink (literal {_quoted(each)}))" for each in sorted(pinned)]
    return _PREAMBLE + "\n".join(lines)


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'
