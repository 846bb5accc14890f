"""Google's Gemini API."""

import json
from collections.abc import Iterator
from typing import ClassVar

from .conversation import Message
from .dialect import INPUT_TOKENS, OUTPUT_TOKENS, SIGNATURE, Event, Json, text_of
from .script import DialectName, Reply

_USAGE = {
    "promptTokenCount": INPUT_TOKENS,
    "candidatesTokenCount": OUTPUT_TOKENS,
    "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
}
_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


class Gemini:
    name: ClassVar[DialectName] = "gemini"

    def messages(self, body: Json) -> Iterator[Message]:
        if body.get("systemInstruction"):
            yield "system", text_of(body["systemInstruction"]["parts"])
        for content in body["contents"]:
            parts = content["parts"]
            for part in parts:
                if "functionResponse" in part:
                    result = part["functionResponse"]["response"]
                    yield "tool", json.dumps(result, ensure_ascii=False)
            if rest := [part for part in parts if "functionResponse" not in part]:
                yield "assistant" if content.get("role") == "model" else "user", text_of(rest)

    def tools(self, body: Json) -> Iterator[str]:
        for group in body.get("tools") or ():
            for function in group.get("functionDeclarations", ()):
                yield function["name"]

    def schema(self, body: Json) -> Json | None:
        config: Json = body.get("generationConfig") or {}
        return config.get("responseJsonSchema") or config.get("responseSchema")

    def error(self, status: int, message: str) -> Json:
        name = _STATUS_NAMES.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": message, "status": name}}

    def whole(self, reply: Reply, model: str, serial: str) -> Json:
        text = [{"text": "".join(reply.chunks)}] if reply.chunks else []
        return _last(reply, [*_thought(reply), *text], model, serial)

    def opening(self, reply: Reply, model: str, serial: str) -> Iterator[Event]:
        if reply.thought:
            yield Event(_response(_thought(reply), model, serial))
        for chunk in reply.chunks:
            yield Event(_response([{"text": chunk}], model, serial), chunk=True)

    def closing(self, reply: Reply, model: str, serial: str) -> Iterator[Event]:
        yield Event(_last(reply, [], model, serial))


def _thought(reply: Reply) -> list[Json]:
    return [{"text": reply.thought, "thought": True}] if reply.thought else []


def _response(parts: list[Json], model: str, serial: str, **fields: object) -> Json:
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **fields}
    return {"candidates": [candidate], "modelVersion": model, "responseId": serial}


def _last(reply: Reply, parts: list[Json], model: str, serial: str) -> Json:
    if reply.tool:
        call = {"id": f"call_{serial}", "name": reply.tool.name, "args": reply.tool.arguments}
        parts = [*parts, {"functionCall": call, "thoughtSignature": SIGNATURE}]
    reason = "MAX_TOKENS" if reply.truncated else "STOP"
    response = _response(parts or [{"text": ""}], model, serial, finishReason=reason)
    return response | {"usageMetadata": _USAGE}
