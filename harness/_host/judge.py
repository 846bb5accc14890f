"""Decides whether the `permissions` setting allows a request. What is unclear is refused.

A request has parts: one for a tool, and one for each command of a shell line. It is refused if any
part reaches our own files or meets a rule that denies. It is allowed if every part is, by a rule
or by the preset, and none reaches a protected path. A callback decides all the rest.
"""

import os

import attrs
import trio

from .._values.policy import CHANGING, READING, Deny, PermissionRequest, Policy, Rule
from .._values.servers import TOOLS_SERVER
from .._values.settings import Settings
from . import calls, rules, shell, shell_git, shell_reads
from .access import Access, Places, within
from .environment import environment
from .guard import Guard
from .shell import Step, Unreadable
from .shell_guesses import guesses

_LEAVE_OUT = " (git leaves a file out with `-- . ':!FILE'`)"


@attrs.frozen
class _Part:
    """With a `doubt`, it is a command that could do anything, and its `accesses` are a guess."""

    accesses: tuple[Access, ...]
    step: Step | None = None
    doubt: str = ""

    @property
    def is_git(self) -> bool:
        return bool(self.step and os.path.basename(self.step.words[0]) == "git")


@attrs.frozen
class Verdict:
    """What the policy says of a request, short of asking a callback.

    Attributes:
        request: The request with real paths, and with a `reason` unless it is allowed.
        is_open: Whether a callback has the last word.
    """

    request: PermissionRequest
    is_open: bool = False


class Judge:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._policy = Policy.of(settings.permissions)
        self.places = Places(settings)
        self._guard = Guard(settings, self.places)

    async def verdict(self, request: PermissionRequest) -> Verdict:
        """Raises `ValueError` for a path that no file can have."""
        parts = await self._parts(request)
        reason = await self._forbids(request, parts)
        is_open = not reason and callable(self._policy.base)
        if not reason and not (self._settings.tools and request.server == TOOLS_SERVER):
            reason = await self._lacks(request, parts)
        request = attrs.evolve(self._as_understood(request, parts), reason=reason)
        return Verdict(request, is_open and bool(reason))

    async def settle(self, verdict: Verdict) -> PermissionRequest:
        """The request, with a `reason` unless it is allowed."""
        if not (verdict.is_open and callable(decide := self._policy.base)):
            return verdict.request
        request = attrs.evolve(verdict.request, reason="")
        if (answer := await decide(request)) is True:
            return request
        reason = answer.reason if isinstance(answer, Deny) else "the client did not allow it"
        return attrs.evolve(request, reason=reason)

    async def may_show(self, path: str, to_a_callback: bool) -> bool:
        """Whether a file's text may go in a request. A callback could allow itself any file."""
        read = Access("read", (path,))
        is_denied = any(
            r.path and rules.may_reach(r, read, self.places) for r in self._policy.denied_reads
        )
        if is_denied or await self._guard.of_ours(read) or await self._guard.of_secrets(read):
            return False
        return to_a_callback or self.places.is_inside(path)

    async def _parts(self, request: PermissionRequest) -> list[_Part]:
        if request.command is None:
            doubt = "the agent does not say what it would run" if request.kind == "execute" else ""
            return [_Part((calls.access(request),), doubt=doubt)]
        folder = self.places.absolute(request.cwd or ".")
        try:
            steps = shell.steps(request.command, folder, self.places.home)
        except Unreadable as error:
            accesses = list(guesses(request.command, [folder], self.places))
            for words in list(shell.rough_commands(request.command))[:100]:
                plain = words[: words.index(">")] if ">" in words else words
                if plain and plain[0] in ("grep", "egrep", "rg"):
                    step = Step(tuple(map(shell.Word, plain)), frozenset([folder]), is_fed=True)
                    accesses += (await self._part(step)).accesses
            return [_Part(tuple(accesses), doubt=str(error))]
        return [await self._part(step) for step in steps]

    async def _part(self, step: Step) -> _Part:
        await trio.lowlevel.checkpoint()  # Each may take a look at many files.
        search_path = environment(self._settings).get("PATH", os.defpath)
        try:
            is_git = shell_reads.plain_name(step.words[0], self.places, search_path) == "git"
            if is_git and not self._policy.allows_everything:
                effect = await shell_git.effect(step, self.places, self._settings)
            else:
                effect = shell_reads.effect(step, self.places, search_path)
        except Unreadable as error:
            effect = shell_reads.Effect(doubt=str(error))
        accesses = effect.accesses
        if effect.doubt:
            accesses += guesses(" ".join(step.words), step.folders, self.places)
        return _Part(accesses, step, effect.doubt)

    async def _forbids(self, request: PermissionRequest, parts: list[_Part]) -> str:
        for rule in self._policy.deny:
            if rules.may_name_tool(rule, request) and self._denies(rule, request, parts):
                fields = attrs.asdict(rule, filter=lambda _, value: value is not None)
                return "a rule denies " + ", ".join(f"{k} {v!r}" for k, v in fields.items())
        for access in (access for part in parts for access in part.accesses):
            if reason := await self._guard.of_ours(access):
                return reason
        return ""

    def _denies(self, rule: Rule, request: PermissionRequest, parts: list[_Part]) -> bool:
        is_command = request.kind == "execute" or request.command is not None
        if rule.command:
            steps = [part.step for part in parts if part.step]
            # A program that is fed its input could be fed a command.
            is_unclear = any(p.doubt and (not p.step or p.step.is_fed) for p in parts)
            could_be = is_command and rules.kind_fits(rule, "execute")
            return could_be and (is_unclear or rules.may_run(rule, steps))
        if not rule.path and rules.kind_fits(rule, "execute" if is_command else request.kind):
            return True
        return any(
            rules.kind_fits(rule, access.kind, widely=True)
            and (rules.may_reach(rule, access, self.places) if rule.path else not part.doubt)
            for part in parts
            for access in part.accesses
        )

    async def _lacks(self, request: PermissionRequest, parts: list[_Part]) -> str:
        """Why neither the rules nor the preset allow a request, or "" if they do."""
        if self._policy.base == "allow-all":
            return ""
        allow = [rule for rule in self._policy.allow if rules.names_tool(rule, request)]
        rest = [part for part in parts if not self._may_run(request, part, allow)]
        for part in (part for part in rest if part.doubt):
            if part.step and not all(map(self.places.is_inside, part.step.folders)):
                return "the command could run outside the workspace"
            if self._policy.base == "run":
                return "commands are allowed only inside the sandbox: run it there"
            named = [repr(rule.command) for rule in allow if rule.command]
            return part.doubt + (f" (the rules allow {', '.join(named)})" if named else "")
        accesses = [access for part in rest for access in part.accesses]
        for access in accesses:
            if reason := self._access_lacks(access, allow):
                return reason
        does_nothing = rest == parts and all(access.kind == "cd" for access in accesses)
        if does_nothing and callable(self._policy.base):
            return "no rule allows it"
        guard = self._guard
        for part in parts:
            for access in part.accesses:
                if reason := await guard.of_secrets(access) or await guard.of_self_running(access):
                    return reason + (_LEAVE_OUT if part.is_git and not part.doubt else "")
        return ""

    def _may_run(self, request: PermissionRequest, part: _Part, allow: list[Rule]) -> bool:
        """Whether a part is a command that is allowed whatever it does."""
        if not (part.step or part.doubt):
            return False
        allow = [rule for rule in allow if not rule.path and rules.kind_fits(rule, "execute")]
        if any(not rule.command for rule in allow):
            return True
        if self._policy.base == "run" and not request.leaves_sandbox:
            return True
        return bool(
            part.step
            and any(rules.starts_command(rule, part.step) for rule in allow)
            and all(map(self.places.is_inside, part.step.folders))
        )

    def _access_lacks(self, access: Access, allow: list[Rule]) -> str:
        base, kind = self._policy.base, access.kind
        allow = [rule for rule in allow if not rule.command and rules.kind_fits(rule, kind)]
        if any(not rule.path for rule in allow):
            return ""
        kinds = {"read-only": READING, "edit": READING + CHANGING, "run": READING + CHANGING}
        by_base = kind == "cd" or (isinstance(base, str) and kind in kinds[base])
        paths = self.places.all_real(access.paths)
        rest = [p for p in paths if not any(rules.covers_path(r, p, self.places) for r in allow)]
        if not by_base and (rest or not paths):
            return f"the policy does not allow {'this change' if kind in CHANGING else 'this tool'}"
        if not paths:
            return "the agent does not say which paths it would touch"
        outside = (path for path in rest if not within(path, self.places.workspace))
        return next((f"{path} is outside the workspace" for path in outside), "")

    def _as_understood(self, request: PermissionRequest, parts: list[_Part]) -> PermissionRequest:
        accesses = [access for part in parts for access in part.accesses if access.kind != "cd"]
        kinds, paths = {access.kind for access in accesses}, request.paths
        is_plain = all(p.step and not p.doubt and not p.is_git for p in parts)
        if is_plain and kinds and kinds <= set(READING):
            request = attrs.evolve(request, kind="search" if "search" in kinds else "read")
            paths = tuple(path for access in accesses for path in access.paths)
        cwd = request.cwd and self.places.real(request.cwd)
        return attrs.evolve(request, paths=self.places.all_real(paths), cwd=cwd)


async def permits(settings: Settings, request: PermissionRequest) -> bool:
    """Whether the `permissions` of these settings allow a request.

    With this, a callback can put to a person only what a stricter policy would refuse.
    """
    await trio.lowlevel.checkpoint()
    judge = Judge(settings)
    return not (await judge.settle(await judge.verdict(request))).reason
