"""Answers one session's requests: permissions, questions, files and terminals."""

import hashlib
import logging
import os
import shlex
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

import attrs
import trio

from .._acp import messages
from .._acp.rpc import INVALID_PARAMS, METHOD_NOT_FOUND, RequestError
from .._transport.child import Command
from .._util.aliases import Json
from .._values.events import Diff
from .._values.limits import MIB, OPEN_REQUESTS
from .._values.policy import CHANGING, READING, PermissionRequest
from .._values.questions import Question
from .._values.settings import Settings
from . import calls, files
from .environment import command_environment
from .judge import Judge, Verdict
from .owner import RunningTurn, SessionOwner
from .shell import LONGEST_LINE
from .terminals import Terminal, output_updates

T = TypeVar("T")
Refine: TypeAlias = Callable[[PermissionRequest, Json], Awaitable[PermissionRequest | None]]
Tell: TypeAlias = Callable[[PermissionRequest], Awaitable[str | Json | None]]

logger = logging.getLogger("harness")

_MOST_TERMINALS = 64  # Each keeps up to 1 MiB.
_MOST_PATHS = 100
_OLD_TEXT_CHARS = 16 * MIB
_NOT_SHOWN = "(The file exists, and its text cannot be shown.)\n"


def capabilities(settings: Settings, wanted: Json) -> Json:
    """What an agent is offered in `initialize`, given what its runtime wants it to be."""
    offered: Json = {"session": {"notices": {}}}
    if settings.on_question:
        offered["elicitation"] = {"form": {}}
    local_only = ("fs", "terminal") if settings.agent_workspace else ()
    return offered | {name: value for name, value in wanted.items() if name not in local_only}


def offers(capabilities: Json, method: str) -> bool:
    group, _, name = method.partition("/")
    if group == "fs":
        flag = {"read_text_file": "readTextFile", "write_text_file": "writeTextFile"}.get(name)
        return bool(capabilities.get("fs", {}).get(flag))
    if group == "terminal" or method == "elicitation/create":
        return bool(capabilities.get(group))
    return method == "session/request_permission"


class Host:
    """Grants and terminals last no longer than their turn.

    `refine` and `tell` are an adapter's `permission` and `refused`.
    """

    def __init__(
        self,
        settings: Settings,
        owner: SessionOwner,
        refine: Refine | None,
        emit: Callable[[Json], None],
        tell: Tell | None = None,
    ) -> None:
        self._settings = settings
        self._owner = owner
        self._refine = refine
        self._emit = emit
        self._tell = tell
        self._judge = Judge(settings)
        self._places = self._judge.places
        # An agent asks for a tool call, and then for its file or terminal: that is one decision.
        self._grants: deque[bytes] = deque(maxlen=OPEN_REQUESTS)
        self._terminals: dict[str, Terminal] = {}
        self._old_text_kept = 0

    async def answer(self, turn: RunningTurn, method: str, params: Json) -> Json:
        """The result of an offered method, or `RequestError`. Cancelled when the turn ends."""
        match method:
            case "session/request_permission":
                return await self._permission(turn, params)
            case "elicitation/create":
                return await self._question(_read(params, messages.Elicitation))
            case "fs/read_text_file" | "fs/write_text_file":
                try:
                    return await self._file(turn, method, _read(params, messages.FileAccess))
                except (OSError, ValueError) as error:
                    raise RequestError(INVALID_PARAMS, str(error)) from None
            case "terminal/create":
                return await self._create_terminal(turn, _read(params, messages.NewTerminal))
            case _:
                return await self._use_terminal(turn, method, str(params.get("terminalId")))

    async def _permission(self, turn: RunningTurn, params: Json) -> Json:
        asked = _read(params, messages.Permission)
        known = turn.tool_calls.get(asked.tool_call.tool_call_id)
        call = known.merged(asked.tool_call) if known else asked.tool_call
        request = calls.as_mcp_call(
            self._settings, calls.describe(call, self._owner), "mcp__{}__".format
        )
        refined = await self._refine(request, params) if self._refine else request
        # Never "always": the agent would stop asking, and may keep that in the user's config.
        yes = [option.option_id for option in asked.options if option.kind == "allow_once"]
        no = [option.option_id for option in asked.options if option.kind == "reject_once"]
        is_an_act = refined and (refined.command or refined.paths or refined.server)
        if not yes:
            request = self._refuse(turn, refined or request, "it cannot be allowed only once")
        elif len(yes) > 1 and not is_an_act:
            request = self._refuse(turn, refined or request, "no policy can answer a question")
        elif refined:
            request = await self._decide(turn, refined)
            self._grant(request)
        if request.reason and self._tell and (answer := await self._tell(request)):
            if isinstance(answer, str):
                raise RequestError(INVALID_PARAMS, answer)
            return answer
        if choices := no if request.reason else yes:
            return {"outcome": {"outcome": "selected", "optionId": choices[0]}}
        return {"outcome": {"outcome": "cancelled"}}

    async def _decide(self, turn: RunningTurn, request: PermissionRequest) -> PermissionRequest:
        """The request as it was judged, with a `reason` if it was refused."""
        try:
            verdict = await self._judge.verdict(request)
            if verdict.request.reason and verdict.request.kind == "edit":
                verdict = attrs.evolve(verdict, request=await self._with_diffs(verdict))
            request = await self._judge.settle(verdict)
        except Exception:
            logger.exception("a permission request was refused, because judging it failed")
            request = attrs.evolve(request, reason="the client failed to judge it")
        await trio.lowlevel.checkpoint_if_cancelled()  # A callback may have outlived its turn.
        return self._refuse(turn, request, request.reason) if request.reason else request

    def _refuse(
        self, turn: RunningTurn, request: PermissionRequest, reason: str
    ) -> PermissionRequest:
        # The turn counts what the agent sent, but not what we added to it.
        self._old_text_kept += sum(len(diff.old_text or "") for diff in request.diffs)
        diffs = request.diffs if self._old_text_kept <= _OLD_TEXT_CHARS else ()
        paths = request.paths[:_MOST_PATHS]
        turn.refused.append(attrs.evolve(request, reason=reason, diffs=diffs, paths=paths))
        return turn.refused[-1]

    async def _with_diffs(self, verdict: Verdict) -> PermissionRequest:
        """Some agents show an overwritten file as a new one, and some show nothing."""
        request, diffs = verdict.request, verdict.request.diffs
        content = request.input.get("content") if isinstance(request.input, dict) else None
        if not diffs and request.paths and isinstance(content, str):
            diffs = (Diff(request.paths[0], None, content),)
        whole, room = [], _OLD_TEXT_CHARS
        for diff in diffs:
            path = self._places.real(diff.path)
            is_there = not self._settings.agent_workspace and os.path.isfile(path)
            if is_there and not diff.old_text:
                may_show = room > 0 and await self._judge.may_show(path, verdict.is_open)
                text = await self._text(path) if may_show else _NOT_SHOWN
                diff, room = attrs.evolve(diff, old_text=text), room - len(text)
            whole.append(diff)
        return attrs.evolve(request, diffs=tuple(whole))

    async def _text(self, path: str) -> str:
        try:
            return await files.read(self._settings, path, None, None)
        except (OSError, ValueError, RequestError):
            return _NOT_SHOWN

    def _grant(self, request: PermissionRequest) -> None:
        if request.reason:
            return
        if request.command is not None:
            self._grants.append(_key("run", request.command, self._places.real(request.cwd or ".")))
        elif request.kind in READING + CHANGING:
            use = "read" if request.kind in READING else "change"
            paths = self._places.all_real(request.paths[:OPEN_REQUESTS])
            self._grants.extend(_key(use, path) for path in paths)

    async def _require(self, turn: RunningTurn, grant: bytes, call: messages.ToolCall) -> None:
        """Use up the grant that covers a call, or else have it judged."""
        if grant in self._grants:
            return self._grants.remove(grant)
        request = calls.describe(call, self._owner)
        if self._refine and request.command:
            request = await self._refine(request, {}) or request
        if reason := (await self._decide(turn, request)).reason:
            raise RequestError(
                INVALID_PARAMS, f"The client's permission policy refused this: {reason}"
            )

    async def _file(self, turn: RunningTurn, method: str, asked: messages.FileAccess) -> Json:
        path = self._places.real(asked.path)
        call = messages.ToolCall("", f"{method} {path}", raw_input={"path": asked.path})
        if method == "fs/read_text_file":
            settings, call = self._settings, attrs.evolve(call, kind="read")
            if self._refine and not await self._refine(calls.describe(call, self._owner), {}):
                settings = attrs.evolve(settings, sandbox=False)  # It is a file of the agent's own.
            elif _key("change", path) not in self._grants:  # An edit reads first.
                await self._require(turn, _key("read", path), call)
            return {"content": await files.read(settings, path, asked.line, asked.limit)}
        if asked.content is None:
            raise RequestError(INVALID_PARAMS, "Invalid params: no content")
        given = {"path": asked.path, "content": asked.content}
        call = attrs.evolve(call, kind="edit", raw_input=given)
        await self._require(turn, _key("change", path), call)
        await files.write(self._settings, path, asked.content)
        return {}

    async def _create_terminal(self, turn: RunningTurn, asked: messages.NewTerminal) -> Json:
        line = shlex.join([asked.command, *asked.args]) if asked.args else asked.command
        if len(line) > LONGEST_LINE:
            raise RequestError(INVALID_PARAMS, f"The line is over {LONGEST_LINE // 1024} KiB.")
        folder = self._places.real(asked.cwd or ".")
        given = {"command": line, "cwd": folder}
        call = messages.ToolCall("", line, kind="execute", raw_input=given)
        await self._require(turn, _key("run", line, folder), call)
        if len(self._terminals) >= _MOST_TERMINALS:
            raise RequestError(
                INVALID_PARAMS, f"{_MOST_TERMINALS} terminals are open: release one."
            )
        # The agent's `env` is left out: it could turn an allowed command into any other.
        env = command_environment(self._settings)
        # Another kind of shell would not read the line as it was judged.
        shell = env["SHELL"] if env.get("SHELL", "").endswith(("/bash", "/zsh")) else "sh"
        argv = ["/bin/sh", "-c", 'exec "$0" -c -- "$1" </dev/null 2>&1', shell, line]
        id = uuid.uuid4().hex
        terminal = self._terminals[id] = Terminal(
            self._settings, Command(argv, env, Path(folder)), asked.output_byte_limit
        )
        turn.start_task(terminal.run, terminal.scope)
        return {"terminalId": id}

    async def _use_terminal(self, turn: RunningTurn, method: str, id: str) -> Json:
        if not (terminal := self._terminals.get(id)):
            raise RequestError(INVALID_PARAMS, "Invalid params: no such terminal")
        match method:
            case "terminal/output":
                result = terminal.output()
                for update in output_updates(turn.tool_calls.values(), id, result["output"]):
                    self._emit(update)
                return result
            case "terminal/wait_for_exit":
                return await terminal.wait()
            case "terminal/kill":
                terminal.scope.cancel()
            case "terminal/release":
                self._terminals.pop(id).scope.cancel()
            case _:
                raise RequestError(METHOD_NOT_FOUND, "Method not found")
        return {}

    async def _question(self, asked: messages.Elicitation) -> Json:
        assert self._settings.on_question
        if asked.mode != "form":
            raise RequestError(INVALID_PARAMS, "Invalid params: only forms were offered")
        question = Question(
            session=self._owner.name,
            principal=self._owner.principal,
            message=asked.message,
            schema=asked.requested_schema,
        )
        answer = await self._settings.on_question(question)
        if answer is None:
            return {"action": "decline"}
        return {"action": "accept", "content": dict(answer)}


def _key(*words: str) -> bytes:
    """Stands for a grant, in a size that the agent does not choose."""
    return hashlib.sha256(ascii(words).encode()).digest()


def _read(params: Json, kind: type[T]) -> T:
    try:
        return messages.read(params, kind)
    except ValueError as error:
        raise RequestError(INVALID_PARAMS, f"Invalid params: {error}") from None
