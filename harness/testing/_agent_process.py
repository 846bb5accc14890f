"""One process of a scripted agent: the ACP methods. As a program, it serves its own stdio."""

import itertools
import json
import os
import pickle
import sys
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import trio

from .._util.aliases import Json
from .._util.lines import Lines
from ._performer import Performer, chunk
from ._script import ConversationFiles, Conversations, Script
from ._steps import Stop

_ALWAYS = ("initialize", "session/new", "session/prompt", "session/set_config_option")


class ScriptedProcess:
    def __init__(
        self,
        script: Script,
        conversations: Conversations,
        write: Callable[[bytes, bool], None],
        exit: Callable[[int], None],
        on_message: Callable[[Json], None] = lambda _: None,
        room: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.room = room  # Waits while stdout is full, where `write` does not.
        self.write = write
        self.exit = exit
        self.reading = trio.CancelScope()
        self.options: dict[str, dict[str, str]] = {}  # Of each open session.
        self._script = script
        self._conversations = conversations
        self._on_message = on_message
        self._turns: dict[str, Performer] = {}
        self._request_ids = itertools.count()
        self._replies: dict[int, trio.MemorySendChannel[Json]] = {}

    async def serve(self, stdin: trio.abc.ReceiveStream) -> None:
        lines = Lines()
        async with trio.open_nursery() as nursery:
            with self.reading:
                async for data in stdin:
                    for line in lines.feed(bytes(data)):
                        self._dispatch(json.loads(line), nursery)
            if self.reading.cancelled_caught:
                await trio.sleep_forever()
            self.exit(0)

    def encode(self, message: Json) -> bytes:
        return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"

    def send(self, message: Json) -> None:
        self.write(self.encode(message), False)

    def call(self, method: str, params: Json) -> Callable[[], Awaitable[Json]]:
        """Send a request, and return the function that waits for its answer."""
        id = next(self._request_ids)
        self._replies[id], reply = trio.open_memory_channel[Json](1)
        self.send({"id": id, "method": method, "params": params})
        return reply.receive

    def _dispatch(self, message: Json, nursery: trio.Nursery) -> None:
        self._on_message(message)
        method, params = message.get("method"), message.get("params", {})
        session_id = params.get("sessionId", "")
        if method is None:
            if type(message["id"]) is int and (reply := self._replies.pop(message["id"], None)):
                reply.send_nowait(message)
        elif method == "session/cancel":
            if turn := self._turns.get(session_id):
                turn.cancel()
        elif "id" in message:
            session_id = uuid.uuid4().hex if method == "session/new" else session_id
            performer = Performer(self, message["id"], session_id)
            if method == "session/prompt":
                self._turns[session_id] = performer
            nursery.start_soon(self._handle, performer, method, session_id, params)

    async def _handle(self, performer: Performer, method: str, id: str, params: Json) -> None:
        if method != "session/prompt":
            await performer.run(self._script.by_method.get(method, ()))
        if method not in (*_ALWAYS, *self._script.operations):
            performer.answer(error={"code": -32601, "message": "Method not found"})
        if performer.answered:
            return
        try:
            if method == "session/prompt":
                await self._prompt(performer, id, params)
            else:
                performer.answer(result=self._result(performer, method, id, params))
        except KeyError as error:
            performer.answer(error={"code": -32002, "message": f"Not found: {error}"})

    async def _prompt(self, turn: Performer, id: str, params: Json) -> None:
        if id not in self.options:
            raise KeyError(id)
        turn.prompt = "\n".join(block.get("text", "") for block in params["prompt"])
        history = self._conversations.read(id)
        turn.earlier_prompts = [text for role, text in history if role == "user"]
        self._conversations.append(id, [("user", turn.prompt)])
        await turn.run([*self._script.steps_for(turn.prompt), Stop()])
        if turn.said and id in self.options:
            self._conversations.append(id, [("agent", "".join(turn.said))])

    def _result(self, performer: Performer, method: str, id: str, params: Json) -> Json:
        script, conversations = self._script, self._conversations
        match method:
            case "initialize":
                return self._hello()
            case "session/new":
                conversations.append(id, [])
                return {"sessionId": id, **self._open(id)}
            case "session/load" | "session/resume":
                history = conversations.read(id)
                for role, text in history if method == "session/load" else ():
                    performer.update(chunk(f"{role}_message_chunk", text))
                return self._open(id)
            case "session/fork":
                fork = uuid.uuid4().hex
                conversations.append(fork, conversations.read(id))
                return {"sessionId": fork, **self._open(fork)}
            case "session/set_config_option":
                self.options[id][params["configId"]] = params["value"]
                return self._config(id)
            case "session/list":
                start, ids = int(params.get("cursor") or 0), conversations.ids()
                end = start + script.page_size
                page = [{"sessionId": each, "cwd": params["cwd"]} for each in ids[start:end]]
                return {"sessions": page, "nextCursor": str(end) if end < len(ids) else None}
            case "session/delete":
                conversations.delete(id)
        self.options.pop(id, None)
        self._turns.pop(id, None)
        return {}

    def _hello(self) -> Json:
        offered: Json = {name.removeprefix("session/"): {} for name in self._script.operations}
        return {
            "protocolVersion": 1,
            "agentInfo": {"name": "scripted", "version": "1"},
            "agentCapabilities": {
                "loadSession": offered.pop("load", None) is not None,
                "sessionCapabilities": offered | {"systemPrompt": {}},
                "promptCapabilities": {"image": True, "embeddedContext": True},
                "mcpCapabilities": {"http": True},
            },
        }

    def _open(self, id: str) -> Json:
        self.options[id] = {name: values[0] for name, values in self._offered().items()}
        return self._config(id)

    def _offered(self) -> dict[str, Any]:
        offered = {"model": self._script.models, "mode": self._script.modes}
        return {name: values for name, values in offered.items() if values}

    def _config(self, id: str) -> Json:
        options = [
            {"id": name, "name": name, "category": name, "type": "select"}
            | {"currentValue": self.options[id][name]}
            | {"options": [{"value": value, "name": value} for value in values]}
            for name, values in self._offered().items()
        ]
        return {"configOptions": options}


def _write(data: bytes, stderr: bool) -> None:
    stream = (sys.stderr if stderr else sys.stdout).buffer
    stream.write(data)
    stream.flush()


async def _main(script_file: Path, conversations: Path) -> None:
    script = pickle.loads(script_file.read_bytes())
    if not os.access(conversations, os.W_OK):  # A principal's sandbox keeps out what is shared.
        conversations = Path.home() / conversations.name
    process = ScriptedProcess(script, ConversationFiles(conversations), _write, os._exit)
    await process.serve(trio.lowlevel.FdStream(os.dup(0)))


def main() -> None:
    trio.run(_main, Path(sys.argv[1]), Path(sys.argv[2]))
