"""Carries out a script's steps for one request to a scripted agent."""

import itertools
import json
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, assert_never

import trio

from .._util.aliases import Json
from . import _steps as s

_BURST = 64  # Repeats that are written together, between checks for a cancel.
_BURST_BYTES = 2**20


class Stage(Protocol):
    """The agent's process, as a performer uses it."""

    room: Callable[[], Awaitable[None]] | None
    write: Callable[[bytes, bool], None]
    exit: Callable[[int], None]
    reading: trio.CancelScope
    options: dict[str, dict[str, str]]

    def encode(self, message: Json) -> bytes: ...

    def send(self, message: Json) -> None: ...

    def call(self, method: str, params: Json) -> Callable[[], Awaitable[Json]]: ...


class Performer:
    def __init__(self, process: Stage, request_id: Any, session_id: str) -> None:
        self.prompt = ""
        self.earlier_prompts: Sequence[str] = ()
        self.said: list[str] = []
        self.answered = False
        self._process = process
        self._request_id = request_id
        self._session_id = session_id
        self._scope = trio.CancelScope()
        self._cancels_to_miss = 0.0
        self._on_cancel: Sequence[s.Step] = ()

    async def run(self, steps: Sequence[s.Step]) -> None:
        with self._scope:
            await self._perform(steps)
        if self._scope.cancelled_caught:
            await self._perform([*self._on_cancel, s.Stop("cancelled")])

    def cancel(self) -> None:
        self._cancels_to_miss -= 1
        if self._cancels_to_miss < 0 and not self.answered:
            self._scope.cancel()

    def answer(self, **body: Any) -> None:
        if not self.answered:
            self.answered = True
            self._process.send({"id": self._request_id, **body})

    def update(self, update: Any) -> None:
        self._process.send(self._notification(update))

    async def _perform(self, steps: Sequence[s.Step]) -> None:
        for step in steps:
            await self._step(step)

    async def _step(self, step: s.Step) -> None:
        process = self._process
        match step:
            case s.Say():
                await self._say(step)
            case s.Think(text):
                self.update(chunk("agent_thought_chunk", text))
            case s.Echo():
                await self._say(s.Say(self.prompt))
            case s.Recall():
                await self._say(s.Say(" | ".join(self.earlier_prompts)))
            case s.SayOptions():
                await self._say(s.Say(" ".join(process.options[self._session_id].values())))
            case s.Tool():
                call = self._start_tool_call(step)
                content = [{"type": "content", "content": {"type": "text", "text": step.output}}]
                end = {"status": step.status, "content": content, "toolCallId": call["toolCallId"]}
                self.update({"sessionUpdate": "tool_call_update", **end})
            case s.Ask():
                await self._ask(step)
            case s.Call(method, params, wait):
                reply = process.call(method, {"sessionId": self._session_id, **params})
                if wait:
                    answer = await reply()
                    await self._say(s.Say(json.dumps(answer.get("error") or answer.get("result"))))
            case s.Update(update):
                self.update(update)
            case s.Write(data, repeat, stderr):
                await self._repeat(data, repeat, 0, stderr=stderr)
            case s.Sleep(seconds):
                await trio.sleep(seconds)
            case s.Stop(reason, usage):
                self.answer(result={"stopReason": reason} | ({"usage": usage} if usage else {}))
            case s.Answer(result):
                self.answer(result=result)
            case s.Fail(message, code, data):
                self.answer(error={"code": code, "message": message, "data": data})
            case s.IgnoreCancels(count):
                self._cancels_to_miss = count
            case s.OnCancel(steps):
                self._on_cancel = steps
            case s.StopReading():
                process.reading.cancel()
            case s.Exit(status):
                process.exit(status)
                await trio.sleep_forever()
            case _:
                assert_never(step)

    async def _say(self, step: s.Say) -> None:
        update = chunk("agent_message_chunk", step.text)
        if step.message_id:
            update["messageId"] = step.message_id
        if step.repeat == 1:
            self.said.append(step.text)
        line = self._process.encode(self._notification(update))
        await self._repeat(line, step.repeat, step.pause)

    async def _repeat(self, data: bytes, left: float, pause: float, stderr: bool = False) -> None:
        most = min(_BURST, _BURST_BYTES // (len(data) + 1) + 1)
        while left >= 1:
            burst = 1 if pause else math.floor(min(left, most))
            self._process.write(data * burst, stderr)
            left -= burst
            if pause or left:
                await trio.sleep(pause)
            if left and self._process.room:
                await self._process.room()

    async def _ask(self, step: s.Ask) -> None:
        params = {
            "sessionId": self._session_id,
            "toolCall": self._start_tool_call(step),
            "options": [{"optionId": kind, "name": kind, "kind": kind} for kind in step.options],
        }
        answer = await self._process.call("session/request_permission", params)()
        chosen = answer.get("result", {}).get("outcome", {}).get("optionId", "")
        await trio.lowlevel.checkpoint()
        await self._perform(step.allowed if chosen.startswith("allow") else step.refused)

    def _start_tool_call(self, step: s.Tool | s.Ask) -> Json:
        call = {
            "toolCallId": f"call-{next(_tool_calls)}",
            "title": step.title,
            "kind": step.kind,
            "rawInput": step.input,
            "locations": [{"path": path} for path in getattr(step, "paths", ())],
        }
        self.update({"sessionUpdate": "tool_call", **call})
        return call

    def _notification(self, update: Any) -> Json:
        params = {"sessionId": self._session_id, "update": update}
        return {"method": "session/update", "params": params}


_tool_calls = itertools.count(1)


def chunk(kind: str, text: str) -> Json:
    return {"sessionUpdate": kind, "content": {"type": "text", "text": text}}
