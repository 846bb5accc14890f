"""Plays a recording back as an agent."""

import copy
import itertools
import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any

import trio
import trio.testing

from .. import Adapter, Agent, ConnectionLost, Policy, Runtime, Secrets, Settings, runtime_for
from .._util import checks
from .._util.aliases import Json, StrPath
from .._util.groups import open_service_nursery
from .._util.lines import Lines
from . import _tape as tape
from ._exchanges import (
    Exchange,
    Exchanges,
    Histories,
    Key,
    answers,
    canonical,
    difference,
    new_session,
)
from ._masking import Mask, local_paths, restore
from ._recording import Wrapper, check_secrets

_INVALID_PARAMS = -32602


def replay(
    path: StrPath,
    *,
    agent: Agent | None = None,
    paced: bool = False,
    secrets: Iterable[str] = (),
) -> Runtime:
    """An agent for `open_client` that answers as the recorded one did. It runs in memory.

    A prompt, option or answer that differs from the recording fails its turn with an
    `AgentError` that shows the difference. Each recorded prompt is answered once.

    Args:
        path: A file that `record` wrote.
        agent: The `Runtime` that was recorded, if it is your own and has an adapter.
        paced: Keep the recorded pauses, on trio's clock. By default there are none.
        secrets: Those given to `record`, if a prompt holds any.

    Raises:
        ValueError: The file is not a recording that can be read, or `agent` is needed.
    """
    header, entries = tape.read(checks.path(path, "path"))
    if agent is None and header.adapter == "custom":
        raise ValueError(
            f"{path} needs the adapter of {header.agent!r}: give its Runtime as agent="
        )
    if agent is None:
        agent = header.agent if header.adapter == "named" else _Plain(header.agent)
    return _Replay(
        runtime_for(agent), header.version, Exchanges(entries), paced, check_secrets(secrets)
    )


class _Plain(Runtime):
    def __init__(self, id: str) -> None:
        self.id = id

    def connect(self, settings: Settings) -> Any:
        raise NotImplementedError


class _Replay(Wrapper):
    def __init__(
        self, wrapped: Runtime, version: int, exchanges: Exchanges, paced: bool, secrets: list[str]
    ) -> None:
        super().__init__(wrapped)
        self.version = version
        self.exchanges = exchanges
        self.histories = Histories()
        self.paced = paced
        self._secrets = secrets

    def before_open(self, settings: Settings, version: str) -> None:
        """What is on this machine's disk is no concern of a replay."""

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter | None:
        adapter = self.wrapped.adapter(settings, emit)
        if self.version == 1:
            adapter = adapter or Adapter(emit)
            adapter.stopped_at_refusal = lambda reply: False  # type: ignore[method-assign]
        return adapter

    def needs_own_store(self, settings: Settings) -> bool:
        return False  # A replay has no tools.

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[trio.abc.Stream]:
        paths = local_paths(settings)
        mask = Mask(paths.items(), [*self._secrets, *self.secrets, *Secrets(settings).known])
        async with open_service_nursery() as nursery:
            judges_alike = self.version > 1 or callable(Policy.of(settings.permissions).base)
            yield _Process(self, paths, mask, nursery, judges_alike)


class _Process(trio.abc.Stream):
    """The standard streams of one replayed process."""

    def __init__(
        self,
        replay: _Replay,
        paths: dict[str, str],
        mask: Mask,
        nursery: trio.Nursery,
        judges_alike: bool,
    ) -> None:
        self.replay = replay
        self.judges_alike = judges_alike
        self.request_ids = itertools.count()
        self.asking: dict[int, _Player] = {}  # By the id of each request that is open.
        self._paths = paths
        self._mask = mask
        self._nursery = nursery
        self._stdin = Lines()
        self._stdout = trio.testing.MemoryReceiveStream()
        self._turns: dict[str, _Player] = {}
        self._end: ConnectionLost | None = None

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint()
        for line in self._stdin.feed(bytes(data)):
            self._dispatch(json.loads(line))

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if data := await self._stdout.receive_some(max_bytes):
            return data
        assert self._end
        raise self._end

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()

    def emit(self, kind: str, body: Any) -> None:
        if self._end:
            return
        line = restore(json.dumps(body), self._paths)
        if kind == "exit":
            end = json.loads(line)
            self._end = ConnectionLost(end["message"], end["status"], end["stderr"])
            self._stdout.put_eof()
        else:
            text = json.loads(line) if kind == "stray" else line
            self._stdout.put_data(text.encode(errors="replace") + b"\n")

    def answer(self, id: object, **body: Json) -> None:
        self.emit("agent", {"jsonrpc": "2.0", "id": id, **body})

    def refuse(self, id: object, why: str) -> None:
        self.answer(id, error={"code": _INVALID_PARAMS, "message": f"replay: {why}"})

    def _dispatch(self, message: Json) -> None:
        message = self._mask(message)
        method, session = message.get("method"), message.get("params", {}).get("sessionId", "")
        if method is None:
            if player := self.asking.pop(message["id"], None):
                player.on_answer(message)
        elif "id" not in message:
            if method == "session/cancel" and session in self._turns:
                self._turns[session].on_cancel()
        elif method == "session/close":  # A recording often ends before this has its answer.
            self.answer(message["id"], result={})
        elif exchange := self.replay.exchanges.take(key := self.replay.histories.key(message)):
            player = _Player(self, exchange, key, message["id"], session)
            if method == "session/prompt":
                self.replay.histories.advance(key, session)
                self._turns[session] = player
            self._nursery.start_soon(player.play)
        else:
            self.refuse(message["id"], self.replay.exchanges.explain(key))


class _Player:
    """Plays one exchange, with this run's ids in place of the recorded ones."""

    def __init__(
        self, process: _Process, exchange: Exchange, key: Key, id: object, session: str
    ) -> None:
        self._process = process
        self._exchange = exchange
        self._key = key
        self._id = id
        self._sessions = {exchange.request.body["params"].get("sessionId"): session}
        self._scope = trio.CancelScope()
        self._answered = self._diverged = False
        self._time = exchange.request.time
        self._request_ids: dict[str, int] = {}
        self._replies: dict[int, trio.Event] = {}

    async def play(self) -> None:
        steps = self._exchange.steps
        self._name_new_session()
        cancels = (n for n, s in enumerate(steps) if s.kind == "client" and "method" in s.body)
        cancel = next(cancels, len(steps))
        with self._scope:
            for step in steps[:cancel]:
                await self._step(step)
            if cancel < len(steps) or not self._answered:
                await trio.sleep_forever()
        if self._diverged:
            return
        if cancel < len(steps):
            self._time = steps[cancel].time
            for step in steps[cancel:]:
                if step.kind != "client":
                    await self._step(step)
        elif not self._answered:
            self._process.answer(self._id, result={"stopReason": "cancelled"})

    def on_cancel(self) -> None:
        self._scope.cancel()

    def on_answer(self, answer: Json) -> None:
        id = answer["id"]
        self._replies[id].set()
        for step in self._exchange.steps:
            if step.kind == "client" and self._request_ids.get(repr(step.body.get("id"))) == id:
                then, now = (canonical(each.get("result") or {}) for each in (step.body, answer))
                if self._differs(step.body, answer) and not (
                    self._scope.cancel_called or self._answered
                ):
                    self._diverged = True
                    self._scope.cancel()
                    why = "the answer to the agent's request differs from the recording"
                    self._process.refuse(self._id, f"{why}:\n{difference(then, now)}")

    def _differs(self, then: Json, now: Json) -> bool:
        """Of a permission, only whether it was given: there are several ways to word a refusal."""
        for step in self._exchange.steps:
            match step.kind, step.body:
                case "agent", {"id": id, "params": {"options": [*options]}} if id == then["id"]:
                    grants = [
                        {"outcome": {"outcome": "selected", "optionId": each.get("optionId")}}
                        for each in options
                        if isinstance(each, dict) and each.get("kind") == "allow_once"
                    ]
                    was, is_now = (each.get("result") in grants for each in (then, now))
                    return self._process.judges_alike and was != is_now
        return (then.get("result") or {}) != (now.get("result") or {})

    def _name_new_session(self) -> None:
        histories = self._process.replay.histories
        for step in self._exchange.steps:
            if recorded := new_session(self._exchange, step):
                names = (f"{recorded}-{n}" if n else recorded for n in itertools.count())
                self._sessions[recorded] = name = next(n for n in names if n not in histories)
                histories.advance(self._key, name)

    async def _step(self, step: tape.Entry) -> None:
        if step.kind == "client":
            if (id := self._request_ids.get(repr(step.body.get("id")))) is not None:
                await self._replies[id].wait()
            elif "output" in (step.body.get("result") or ()):
                self._show_terminal_output(step)
        else:
            if self._process.replay.paced and step.time > self._time:
                await trio.sleep(step.time - self._time)
            if step.kind != "agent":
                self._process.emit(step.kind, step.body)
            elif not str(step.body.get("method")).startswith(("fs/", "terminal/")):
                # Those would have the client really write files and run commands.
                self._process.emit("agent", self._translated(step))
        self._time = step.time

    def _show_terminal_output(self, answer: tape.Entry) -> None:
        """No command runs now, so the agent's side gives what the client's terminal gave then."""
        sent = [step.body for step in self._exchange.steps if step.kind == "agent"]
        for body in sent:
            if body.get("method") == "terminal/output" and body.get("id") == answer.body.get("id"):
                session, terminal = body["params"]["sessionId"], body["params"]["terminalId"]
                text = {"type": "text", "text": answer.body["result"]["output"]}
                for id in _calls_showing(terminal, sent):
                    update = {"sessionUpdate": "tool_call_update", "toolCallId": id}
                    update["content"] = [{"type": "content", "content": text}]
                    params = {"sessionId": self._sessions.get(session, session), "update": update}
                    self._process.emit(
                        "agent", {"jsonrpc": "2.0", "method": "session/update", "params": params}
                    )

    def _translated(self, step: tape.Entry) -> Json:
        message: Json = {name: copy.copy(part) for name, part in step.body.items()}
        for part in (message.get("params"), message.get("result")):
            if isinstance(part, dict) and isinstance(session := part.get("sessionId"), str):
                part["sessionId"] = self._sessions.get(session, session)
        match message:
            case _ if answers(self._exchange, step):
                message["id"], self._answered = self._id, True
            case {"method": "$/cancel_request", "params": {"requestId": recorded}}:
                message["params"]["requestId"] = self._request_ids.get(repr(recorded))
            case {"method": str(), "id": recorded}:
                id = message["id"] = next(self._process.request_ids)
                self._request_ids[repr(recorded)], self._replies[id] = id, trio.Event()
                self._process.asking[id] = self
            case {"id": _}:
                message["id"] = None  # An answer to nothing then must be so now.
        return message


def _calls_showing(terminal: str, messages: list[Json]) -> Iterator[Any]:
    for message in messages:
        match message:
            case {"params": {"update": {"toolCallId": id, "content": [*items]}}}:
                if any(isinstance(it, dict) and it.get("terminalId") == terminal for it in items):
                    yield id
