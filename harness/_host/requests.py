"""Answers one session's requests: permissions, questions, files and terminals."""

import logging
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
from .._values.limits import OPEN_REQUESTS
from .._values.policy import CHANGING, PermissionRequest
from .._values.questions import Question
from .._values.settings import Settings
from . import calls, files
from .environment import environment
from .judge import Judge
from .owner import RunningTurn, SessionOwner
from .terminals import Terminal, output_updates

T = TypeVar("T")
Refine: TypeAlias = Callable[[PermissionRequest, Json], Awaitable[PermissionRequest | None]]

logger = logging.getLogger("harness")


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
    """Grants and terminals last no longer than their turn."""

    def __init__(
        self,
        settings: Settings,
        owner: SessionOwner,
        refine: Refine | None,
        emit: Callable[[Json], None],
    ) -> None:
        self._settings = settings
        self._owner = owner
        self._refine = refine
        self._emit = emit
        self._judge = Judge(settings)
        # An agent asks for a tool call, and then for its file or terminal: that is one decision.
        self._granted: deque[PermissionRequest] = deque(maxlen=OPEN_REQUESTS)
        self._terminals: dict[str, Terminal] = {}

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
        # Never "always": the agent would stop asking, and may keep that in the user's config.
        options = {option.kind: option.option_id for option in reversed(asked.options)}
        refined = await self._refine(request, params) if self._refine else request
        if "allow_once" not in options:
            turn.refused.append(refined or request)
            choice = options.get("reject_once")
        elif refined is None or await self._decide(turn, refined):
            choice = options["allow_once"]
        else:
            choice = options.get("reject_once")
        if choice is None:
            return {"outcome": {"outcome": "cancelled"}}
        return {"outcome": {"outcome": "selected", "optionId": choice}}

    async def _decide(self, turn: RunningTurn, request: PermissionRequest) -> bool:
        try:
            request = attrs.evolve(request, paths=self._judge.real_paths(request.paths))
            allowed = await self._judge.allows(request)
        except Exception:
            logger.exception("a permission request was refused, because judging it failed")
            allowed = False
        await trio.lowlevel.checkpoint_if_cancelled()  # A callback may have outlived its turn.
        if allowed:
            self._granted.append(attrs.evolve(request, input=None, diffs=()))
        else:
            turn.refused.append(request)
        return allowed

    async def _require(
        self,
        turn: RunningTurn,
        call: messages.ToolCall,
        is_for_it: Callable[[PermissionRequest], bool],
        diffs: tuple[Diff, ...] = (),
    ) -> None:
        """Use up the grant that covers a call, asking for one if there is none."""
        grant = next(filter(is_for_it, self._granted), None)
        if grant is None:
            request = attrs.evolve(calls.describe(call, self._owner), diffs=diffs)
            if self._refine and request.command:
                request = await self._refine(request, {}) or request
            if not await self._decide(turn, request):
                raise RequestError(INVALID_PARAMS, "The client's permission policy refused this.")
            grant = self._granted[-1]
        if not (call.kind == "read" and grant.kind in CHANGING):  # An edit reads first.
            self._granted.remove(grant)

    async def _file(self, turn: RunningTurn, method: str, asked: messages.FileAccess) -> Json:
        path = self._judge.real_path(asked.path)
        call = messages.ToolCall("", f"{method} {path}", raw_input={"path": path})
        if method == "fs/read_text_file":
            await self._require(turn, attrs.evolve(call, kind="read"), lambda g: path in g.paths)
            text = await trio.to_thread.run_sync(files.read, path, asked.line, asked.limit)
            return {"content": text}
        if asked.content is None:
            raise RequestError(INVALID_PARAMS, "Invalid params: no content")
        await self._require(
            turn,
            attrs.evolve(call, kind="edit"),
            lambda grant: path in grant.paths and grant.kind in CHANGING,
            (Diff(path, None, asked.content),),
        )
        await trio.to_thread.run_sync(files.write, path, asked.content)
        return {}

    async def _create_terminal(self, turn: RunningTurn, asked: messages.NewTerminal) -> Json:
        line = shlex.join([asked.command, *asked.args]) if asked.args else asked.command
        call = messages.ToolCall("", line, kind="execute", raw_input={"command": line})
        await self._require(turn, call, lambda grant: grant.command == line)
        # The agent's `env` is left out: it could turn an allowed command into any other.
        env = environment(self._settings)
        argv = ["/bin/sh", "-c", 'exec "$0" -c "$1" </dev/null 2>&1', env.get("SHELL", "sh"), line]
        folder = Path(self._judge.real_path(asked.cwd or "."))
        id = uuid.uuid4().hex
        terminal = self._terminals[id] = Terminal(
            Command(argv, env, folder), asked.output_byte_limit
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


def _read(params: Json, kind: type[T]) -> T:
    try:
        return messages.read(params, kind)
    except ValueError as error:
        raise RequestError(INVALID_PARAMS, f"Invalid params: {error}") from None
