"""What the agent may do, as plain values. `host/judge.py` applies them."""

import os
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal, TypeAlias, get_args

import attrs
from attrs.converters import optional

from .._util import checks
from .events import Diff

Preset: TypeAlias = Literal["read-only", "edit", "run", "allow-all"]

READING = ("read", "search")
CHANGING = ("edit", "delete", "move")
KINDS = (*READING, *CHANGING, "execute", "fetch", "think", "switch_mode", "other")

# Bare words, and quotes in which no shell expands anything.
_PLAIN_LINE = re.compile(r"""(?:[\w@%+=:,./^~*? \t-]|'[^'\n\\]*'|"[^"\n\\$`!]*")*+""")


@attrs.frozen(kw_only=True)
class PermissionRequest:
    """Something the agent asks to do.

    Attributes:
        title: The agent's words for it. The model may have chosen them: show them, never judge.
        kind: "read", "search", "edit", "delete", "move", "execute", "fetch" or "other", mostly.
        name: The tool's name, where the agent tells.
        server: The configured MCP server that the tool belongs to.
        input: The tool's arguments.
        command: The whole shell line.
        paths: The real, absolute paths that it reads or changes. A command has none, unless
            reading is all that it does: it is then of kind "read" or "search".
        cwd: The folder that the command starts in, where the agent names one.
        leaves_sandbox: Whether the agent asks to run the command outside the sandbox.
        reason: Why it was refused, in words for the model. Empty until it has been.
    """

    session: str | None
    principal: str | None
    tool_call_id: str
    title: str
    kind: str = "other"
    name: str | None = None
    server: str | None = None
    input: Any = None
    command: str | None = None
    paths: tuple[str, ...] = ()
    diffs: tuple[Diff, ...] = ()
    cwd: str | None = None
    leaves_sandbox: bool = False
    reason: str = ""


@attrs.frozen
class Deny:
    """A callback's refusal, with the reason that the model is told."""

    reason: str = attrs.field(validator=checks.is_word)

    def __bool__(self) -> bool:
        return False


PermissionCallback: TypeAlias = Callable[[PermissionRequest], Awaitable[bool | Deny]]
"""Returns True to allow. It is cancelled when its turn ends, and an exception refuses."""


def plain_words(line: str) -> list[str] | None:
    """The words of a shell line, or None if it chains, substitutes or redirects."""
    line = line.strip()
    return shlex.split(line) if _PLAIN_LINE.fullmatch(line) else None


def _path(value: str | os.PathLike[str]) -> str:
    return checks.word(os.fspath(value) if isinstance(value, os.PathLike) else value, "path")


@attrs.frozen(kw_only=True)
class Rule:
    """Matches the requests that fit all of its fields.

    Attributes:
        kind: A `PermissionRequest.kind`.
        tool: A tool's name.
        server: The name of one of the `mcp_servers`.
        path: A file, or a folder with all that is in it, from the workspace unless absolute.
            `*` stands for any characters, `/` included.
        command: The first words of a command, such as "git diff".
    """

    kind: str | None = None
    tool: str | None = None
    server: str | None = None
    path: str | None = attrs.field(default=None, converter=optional(_path))
    command: str | None = None

    def __attrs_post_init__(self) -> None:
        fields = attrs.asdict(self, filter=lambda _, value: value is not None)
        if not fields:
            raise ValueError("a rule needs a kind, tool, server, path or command")
        for name, value in fields.items():
            checks.word(value, f"a rule's {name}")
        if self.kind and self.kind not in KINDS:
            raise ValueError(checks.unknown(self.kind, KINDS, "kind"))
        if self.command and ("*" in self.command or not plain_words(self.command)):
            raise ValueError(
                f"a rule's command is the first words of one command, not {self.command!r}"
            )
        if (self.command or self.kind == "execute") and self.path:
            raise ValueError("a rule cannot limit a command by path: what it touches is unknown")

    def covers(self, kind: str) -> bool:
        """Whether it could match a request of this kind from one of the agent's own tools."""
        if self.server or (self.command and kind != "execute"):
            return False
        return self.kind in (None, kind) and not (self.path and kind == "execute")


def _rules(value: Iterable[Rule]) -> tuple[Rule, ...]:
    rules = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(rule, Rule) for rule in rules):
        raise ValueError("allow and deny must be lists of Rule, such as [Rule(command='git diff')]")
    return rules


@attrs.frozen
class Policy:
    """Rules on top of a preset or a callback: `deny` wins, then `allow`, then `base` decides."""

    base: Preset | PermissionCallback = "read-only"
    allow: tuple[Rule, ...] = attrs.field(default=(), converter=_rules, kw_only=True)
    deny: tuple[Rule, ...] = attrs.field(default=(), converter=_rules, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not callable(self.base) and self.base not in get_args(Preset):
            raise ValueError(
                "permissions must be 'read-only', 'edit', 'run', 'allow-all', a Policy or an "
                f"async function, not {self.base!r}"
            )

    @staticmethod
    def of(permissions: "Permissions") -> "Policy":
        """Any value of the `permissions` setting, as a `Policy`."""
        return permissions if isinstance(permissions, Policy) else Policy(permissions)

    @property
    def allows_everything(self) -> bool:
        """Whether there is nothing to enforce."""
        return self.base == "allow-all" and not self.deny

    @property
    def denied_reads(self) -> list[Rule]:
        """The rules that hold only on an agent that asks before it reads."""
        return [rule for rule in self.deny if not rule.tool and any(map(rule.covers, READING))]

    @property
    def guards_paths(self) -> bool:
        """Whether secrets, and what runs by itself, need a rule that names their path."""
        return self.base in ("read-only", "edit", "run")

    @property
    def may_run_commands(self) -> bool:
        """False if not even `git log` could be allowed, so that the agent needs no shell."""
        return Rule(kind="execute") not in self.deny

    @property
    def may_run_programs(self) -> bool:
        """Whether a command that does more than read could be allowed."""
        by_rule = any(rule.covers("execute") for rule in self.allow)
        return self.runs_any_command or (by_rule and self.may_run_commands)

    @property
    def runs_any_command(self) -> bool:
        """Whether a command could be allowed without being named."""
        by_base = self.base not in ("read-only", "edit")
        return self.may_run_commands and (by_base or Rule(kind="execute") in self.allow)

    @property
    def may_change_files(self) -> bool:
        """Whether a change could be allowed, be it by a tool or by a program."""
        by_rule = any(rule.covers(kind) for rule in self.allow for kind in CHANGING)
        by_tool = (by_rule or self.base != "read-only") and Rule(kind="edit") not in self.deny
        return by_tool or self.may_run_programs


Permissions: TypeAlias = Preset | Policy | PermissionCallback


def check_permissions(value: Permissions) -> Permissions:
    Policy.of(value)
    return value
