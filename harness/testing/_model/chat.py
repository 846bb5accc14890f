"""OpenAI's chat completions API."""

import json
from collections.abc import Iterator
from typing import ClassVar

from .conversation import Message
from .dialect import INPUT_TOKENS, OUTPUT_TOKENS, Event, Json, openai_error, openai_role, text_of
from .script import DialectName, Reply, ToolUse

_USAGE = {
    "prompt_tokens": INPUT_TOKENS,
    "completion_tokens": OUTPUT_TOKENS,
    "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
}


class Chat:
    name: ClassVar[DialectName] = "chat"
    error = staticmethod(openai_error)

    def messages(self, body: Json) -> Iterator[Message]:
        for message in body["messages"]:
            yield openai_role(message["role"]), text_of(message.get("content"))

    def tools(self, body: Json) -> Iterator[str]:
        for tool in body.get("tools") or ():
            yield tool[tool["type"]]["name"]

    def schema(self, body: Json) -> Json | None:
        wanted: Json = (body.get("response_format") or {}).get("json_schema", {})
        return wanted.get("schema")

    def whole(self, reply: Reply, model: str, serial: str) -> Json:
        message: Json = {"role": "assistant", "content": "".join(reply.chunks)}
        if reply.thought:
            message["reasoning_content"] = reply.thought
        if reply.tool:
            message["tool_calls"] = [_call(reply.tool, serial)]
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
        return _envelope("chat.completion", model, serial, choices=[choice], usage=_USAGE)

    def opening(self, reply: Reply, model: str, serial: str) -> Iterator[Event]:
        yield Event(_delta(model, serial, {"role": "assistant"}))
        if reply.thought:
            yield Event(_delta(model, serial, {"reasoning_content": reply.thought}))
        for chunk in reply.chunks:
            yield Event(_delta(model, serial, {"content": chunk}), chunk=True)

    def closing(self, reply: Reply, model: str, serial: str) -> Iterator[Event]:
        if reply.tool:
            call = {"index": 0, **_call(reply.tool, serial)}
            yield Event(_delta(model, serial, {"tool_calls": [call]}))
        yield Event(_delta(model, serial, {}, _finish_reason(reply)))
        yield Event(_envelope("chat.completion.chunk", model, serial, choices=[], usage=_USAGE))
        yield Event("[DONE]")


def _envelope(kind: str, model: str, serial: str, **fields: object) -> Json:
    return {"id": f"chatcmpl-{serial}", "object": kind, "created": 1, "model": model, **fields}


def _delta(model: str, serial: str, delta: Json, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return _envelope("chat.completion.chunk", model, serial, choices=[choice])


def _call(tool: ToolUse, serial: str) -> Json:
    function = {"name": tool.name, "arguments": json.dumps(tool.arguments)}
    return {"id": f"call_{serial}", "type": "function", "function": function}


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.truncated else "tool_calls" if reply.tool else "stop"
