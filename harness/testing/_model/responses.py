"""OpenAI's Responses API."""

import json
from collections.abc import Iterator
from typing import ClassVar

from .conversation import Message
from .dialect import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    Event,
    Json,
    openai_error,
    openai_role,
    text_of,
    typed_event,
)
from .script import DialectName, Reply, ToolUse

_USAGE = {
    "input_tokens": INPUT_TOKENS,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens": OUTPUT_TOKENS,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
}


class Responses:
    name: ClassVar[DialectName] = "responses"
    error = staticmethod(openai_error)

    def messages(self, body: Json) -> Iterator[Message]:
        if body.get("instructions"):
            yield "system", text_of(body["instructions"])
        for item in _input(body):
            if item.get("type", "").endswith("_output"):
                yield "tool", text_of(item.get("output"))
            elif "role" in item:
                yield openai_role(item["role"]), text_of(item.get("content"))

    def tools(self, body: Json) -> Iterator[str]:
        yield from _names(body)
        for item in _input(body):
            if item.get("type") == "additional_tools":
                yield from _names(item)

    def schema(self, body: Json) -> Json | None:
        wanted: Json = (body.get("text") or {}).get("format", {})
        return wanted.get("schema")

    def whole(self, reply: Reply, model: str, serial: str) -> Json:
        output = []
        if reply.thought:
            output.append(_reasoning(reply.thought, serial))
        if reply.chunks:
            output.append(_message(reply, serial))
        if reply.tool:
            output.append(_call(reply.tool, serial))
        response = _started(model, serial) | {"output": output, "usage": _USAGE}
        if reply.truncated:
            details = {"reason": "max_output_tokens"}
            return response | {"status": "incomplete", "incomplete_details": details}
        return response | {"status": "completed"}

    def opening(self, reply: Reply, model: str, serial: str) -> Iterator[Event]:
        yield typed_event("response.created", response=_started(model, serial))
        index = 0
        if reply.thought:
            item = _reasoning(reply.thought, serial)
            yield _item_event("added", index, item | {"summary": []})
            yield typed_event(
                "response.reasoning_summary_text.delta",
                item_id=item["id"],
                output_index=index,
                summary_index=0,
                delta=reply.thought,
            )
            yield _item_event("done", index, item)
            index += 1
        if reply.chunks:
            item = _message(reply, serial)
            yield _item_event("added", index, item | {"content": [], "status": "in_progress"})
            place = {"item_id": item["id"], "output_index": index, "content_index": 0}
            yield typed_event("response.content_part.added", part=_output_text(""), **place)
            for chunk in reply.chunks:
                yield typed_event("response.output_text.delta", chunk=True, delta=chunk, **place)

    def closing(self, reply: Reply, model: str, serial: str) -> Iterator[Event]:
        index = 1 if reply.thought else 0
        if reply.chunks:
            yield _item_event("done", index, _message(reply, serial))
            index += 1
        if reply.tool:
            yield _item_event("added", index, _call(reply.tool, serial))
            yield _item_event("done", index, _call(reply.tool, serial))
        response = self.whole(reply, model, serial)
        yield typed_event(f"response.{response['status']}", response=response)


def _input(body: Json) -> list[Json]:
    items = body["input"]
    return [{"role": "user", "content": items}] if isinstance(items, str) else list(items)


def _names(holder: Json, prefix: str = "") -> Iterator[str]:
    for tool in holder.get("tools") or ():
        if tool["type"] == "namespace":
            yield from _names(tool, f"{tool['name']}.")
        else:
            yield prefix + tool.get("name", tool["type"])


def _started(model: str, serial: str) -> Json:
    return {
        "id": f"resp_{serial}",
        "object": "response",
        "created_at": 1,
        "model": model,
        "status": "in_progress",
        "output": [],
    }


def _item_event(stage: str, index: int, item: Json) -> Event:
    return typed_event(f"response.output_item.{stage}", output_index=index, item=item)


def _reasoning(thought: str, serial: str) -> Json:
    summary = [{"type": "summary_text", "text": thought}]
    return {"type": "reasoning", "id": f"rs_{serial}", "summary": summary}


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _message(reply: Reply, serial: str) -> Json:
    return {
        "type": "message",
        "id": f"msg_{serial}",
        "role": "assistant",
        "status": "completed",
        "content": [_output_text("".join(reply.chunks))],
    }


def _call(tool: ToolUse, serial: str) -> Json:
    namespace, _, name = tool.name.rpartition(".")
    call = {"id": f"fc_{serial}", "call_id": f"call_{serial}", "name": name, "status": "completed"}
    if namespace:
        call["namespace"] = namespace
    if isinstance(tool.arguments, str):
        return call | {"type": "custom_tool_call", "input": tool.arguments}
    return call | {"type": "function_call", "arguments": json.dumps(tool.arguments)}
