"""Matches rules. One that allows is taken at its word, and one that denies is taken widely."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence

from .._values.policy import CHANGING, READING, PermissionRequest, Rule, plain_words
from .access import Access, Places, within
from .shell import Step, rough_commands

_LONGEST_NAME = 60  # Near 64 characters, agents begin to shorten a tool's whole name.
_SHORTENED = re.compile(r"\.\.\.|___|[_-][0-9a-f]{6,}\Z")


def kind_fits(rule: Rule, kind: str, *, widely: bool = False) -> bool:
    # To deny reading is to deny a search that shows the text, and likewise for editing.
    kinds = {"read": READING, "edit": CHANGING}.get(rule.kind or "", ()) if widely else ()
    return rule.kind in (None, kind) or kind in kinds


def names_tool(rule: Rule, request: PermissionRequest) -> bool:
    return rule.tool in (None, request.name) and rule.server in (None, request.server)


def may_name_tool(rule: Rule, request: PermissionRequest) -> bool:
    """Whether the request is for a rule's tool and server, however the agent respells them."""
    name, server = request.name or "", _letters(rule.server or "")
    if request.server is not None or request.kind != "other":
        if rule.server and (request.server is None or server != _letters(request.server)):
            return False
        is_long = len(f"mcp__{request.server}__{name}") >= _LONGEST_NAME
        return not rule.tool or _may_spell(name, _letters(rule.tool), is_long=is_long)
    # No server was told apart, so its name may still be in front of the tool's.
    is_long = len(name) >= _LONGEST_NAME
    if not rule.server:
        tool = _letters(rule.tool or "")
        ends = (name[cut.start() :] for cut in re.finditer(r"^|[\W_]", name[:256]))
        return not rule.tool or any(_may_spell(end, tool, is_long=is_long) for end in ends)
    if not rule.tool:
        return _letters(name).startswith((server, f"mcp{server}"))
    whole = server + _letters(rule.tool)
    return any(_may_spell(name, each, is_long=is_long) for each in (whole, f"mcp{whole}"))


def _may_spell(name: str, letters: str, *, is_long: bool) -> bool:
    head, *tail = map(_letters, _SHORTENED.split(name, maxsplit=1))
    if letters == _letters(name) or (letters == head and tail == [""]):
        return True
    return bool(is_long and head and letters.startswith(head) and letters.endswith("".join(tail)))


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def starts_command(rule: Rule, step: Step) -> bool:
    prefix = tuple(plain_words(rule.command or "") or ())
    return any(words[: len(prefix)] == prefix for words in (step.words, *step.wrappers))


def may_run(rule: Rule, steps: Sequence[Step]) -> bool:
    """In order, anywhere: `git -C . push` and `env sh -c '/bin/git push'` are `git push` too."""
    said = [word for step in steps for words in (*step.wrappers, step.words) for word in words]
    exact = " ".join(said).split()
    rough = [word for words in rough_commands(" ".join(said)) for word in words]
    patterns = {posixpath.basename(word) for word in said if word.is_pattern}
    wanted = [posixpath.basename(word) for word in plain_words(rule.command or "") or ()]
    for words in (exact, rough):
        rest = map(posixpath.basename, words)
        if all(
            any(
                word.casefold() == each.casefold()
                or (word in patterns and fnmatch.fnmatchcase(each, word))
                for word in rest
            )
            for each in wanted
        ):
            return True
    return False


def covers_path(rule: Rule, real: str, places: Places) -> bool:
    assert rule.path
    # A link in the workspace must not carry a grant somewhere else.
    in_workspace = not rule.path.startswith(("/", "~", ".."))
    plain = posixpath.normpath(posixpath.join(places.workspace, rule.path))
    return _fits(real, plain if in_workspace else places.real(rule.path))


def may_reach(rule: Rule, access: Access, places: Places) -> bool:
    assert rule.path
    if not access.paths:
        return access.kind in READING + CHANGING
    pattern = places.real(rule.path).casefold()  # As macOS does.
    fixed = posixpath.dirname(pattern.partition("*")[0]) if "*" in pattern else pattern
    takes_folders = access.kind in ("search", "delete", "move")
    return any(
        _fits(path, pattern)
        or (takes_folders and within(fixed, path))
        or (takes_folders and "*" in pattern and within(path, fixed))
        for path in map(str.casefold, places.all_real(access.paths))
    )


def _fits(path: str, pattern: str) -> bool:
    only_stars = pattern.rstrip("/").replace("[", "[[]").replace("?", "[?]")
    return fnmatch.fnmatchcase(f"{path}/", f"{only_stars}/*")
