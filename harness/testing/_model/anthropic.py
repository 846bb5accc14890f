"""Anthropic's messages API."""

import json
from collections.abc import Iterator
from typing import ClassVar

from .conversation import Message
from .dialect import INPUT_TOKENS, OUTPUT_TOKENS, SIGNATURE, Event, Json, text_of, typed_event
from .script import DialectName, Reply, ToolUse

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class Anthropic:
    name: ClassVar[DialectName] = "anthropic"

    def messages(self, body: Json) -> Iterator[Message]:
        if body.get("system"):
            yield "system", text_of(body["system"])
        for message in body["messages"]:
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            yield from (("tool", text_of(b)) for b in blocks if b["type"] == "tool_result")
            if rest := [block for block in blocks if block["type"] != "tool_result"]:
                yield message["role"], text_of(rest)

    def tools(self, body: Json) -> Iterator[str]:
        for tool in body.get("tools") or ():
            yield tool["name"]

    def schema(self, body: Json) -> Json | None:
        wanted: Json = (body.get("output_config") or {}).get("format") or {}
        return wanted.get("schema")

    def error(self, status: int, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def whole(self, reply: Reply, model: str, serial: str) -> Json:
        content: list[Json] = []
        if reply.thought:
            content.append({"type": "thinking", "thinking": reply.thought, "signature": SIGNATURE})
        if reply.chunks:
            content.append({"type": "text", "text": "".join(reply.chunks)})
        if reply.tool:
            content.append(_call(reply.tool, serial))
        return {
            "id": f"msg_{serial}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": _stop_reason(reply),
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
        }

    def opening(self, reply: Reply, model: str, serial: str) -> Iterator[Event]:
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 0}
        empty = self.whole(Reply(), model, serial) | {"stop_reason": None, "usage": usage}
        yield typed_event("message_start", message=empty)
        index = 0
        if reply.thought:
            yield _start(index, {"type": "thinking", "thinking": "", "signature": ""})
            yield _delta(index, {"type": "thinking_delta", "thinking": reply.thought})
            yield _delta(index, {"type": "signature_delta", "signature": SIGNATURE})
            yield _stop(index)
            index += 1
        if reply.chunks:
            yield _start(index, {"type": "text", "text": ""})
            for chunk in reply.chunks:
                yield _delta(index, {"type": "text_delta", "text": chunk}, chunk=True)

    def closing(self, reply: Reply, model: str, serial: str) -> Iterator[Event]:
        index = 1 if reply.thought else 0
        if reply.chunks:
            yield _stop(index)
            index += 1
        if reply.tool:
            arguments = json.dumps(reply.tool.arguments)
            yield _start(index, _call(reply.tool, serial) | {"input": {}})
            yield _delta(index, {"type": "input_json_delta", "partial_json": arguments})
            yield _stop(index)
        yield typed_event(
            "message_delta",
            delta={"stop_reason": _stop_reason(reply)},
            usage={"output_tokens": OUTPUT_TOKENS},
        )
        yield typed_event("message_stop")


def _start(index: int, block: Json) -> Event:
    return typed_event("content_block_start", index=index, content_block=block)


def _delta(index: int, delta: Json, *, chunk: bool = False) -> Event:
    return typed_event("content_block_delta", chunk=chunk, index=index, delta=delta)


def _stop(index: int) -> Event:
    return typed_event("content_block_stop", index=index)


def _call(tool: ToolUse, serial: str) -> Json:
    return {"type": "tool_use", "id": f"toolu_{serial}", "name": tool.name, "input": tool.arguments}


def _stop_reason(reply: Reply) -> str:
    return "max_tokens" if reply.truncated else "tool_use" if reply.tool else "end_turn"
