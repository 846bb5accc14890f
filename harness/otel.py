"""Traces and metrics, by OpenTelemetry's GenAI conventions. Needs the `otel` extra."""

import json
import time
from typing import Any

from . import (
    Completed,
    Configuration,
    Event,
    Failed,
    Text,
    TokenUsage,
    ToolCallStarted,
    ToolCallUpdated,
    TurnCancelled,
    TurnInfo,
    TurnObserver,
    __version__,
)

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError("harness.otel needs `pip install 'trio-acp-harness[otel]'`") from error

__all__ = ["OpenTelemetry"]

_CONTENT_CHARACTERS = 65536
_SECONDS = [0.01 * 2**power for power in range(18)]  # The conventions' 14, and on to 22 minutes.
_CANCEL_SECONDS = [0.001 * 2**power for power in range(15)]
_TOKENS = [4**power for power in range(14)]


class OpenTelemetry:
    """The `observer` that gives each turn a span under its caller's, and each tool call one too.

    Args:
        tracer_provider: The default is the global one.
        meter_provider: Likewise.
        capture_content: Also record prompts, answers, error messages, and tools' titles, input
            and output. Any of them may hold private data.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        capture_content: bool = False,
    ) -> None:
        if not isinstance(capture_content, bool):
            raise ValueError(f"capture_content must be True or False, not {capture_content!r}")
        self._capture = capture_content
        self._tracer = trace.get_tracer("harness", __version__, tracer_provider)
        meter = metrics.get_meter("harness", __version__, meter_provider)

        def histogram(name: str, unit: str, about: str, buckets: Any) -> metrics.Histogram:
            return meter.create_histogram(
                name, unit, about, explicit_bucket_boundaries_advisory=buckets
            )

        self._duration = histogram(
            "gen_ai.client.operation.duration", "s", "The length of a turn.", _SECONDS
        )
        self._tokens = histogram(
            "gen_ai.client.token.usage", "{token}", "The tokens of a turn.", _TOKENS
        )
        self._cancel_latency = histogram(
            "harness.cancel.latency", "s", "From a cancel to the agent's answer.", _CANCEL_SECONDS
        )

    def __call__(self, turn: TurnInfo) -> TurnObserver:
        return _TracedTurn(self, turn)


class _TracedTurn(TurnObserver):
    def __init__(self, telemetry: OpenTelemetry, turn: TurnInfo) -> None:
        self._telemetry = telemetry
        # The few attributes that metrics carry too.
        self._labels: dict[str, str] = _given(
            {
                "gen_ai.operation.name": "invoke_agent",
                "gen_ai.agent.name": turn.runtime_id,
                "gen_ai.provider.name": turn.runtime_id,
                "gen_ai.request.model": turn.model,
            }
        )
        self._span = telemetry._tracer.start_span(
            f"invoke_agent {turn.runtime_id}",
            kind=trace.SpanKind.CLIENT,
            attributes=self._labels | _given({"harness.session.name": turn.session}),
        )
        self._capture = telemetry._capture and self._span.is_recording()
        self._tools: dict[str, trace.Span] = {}
        self._answer = ""
        self._prompts = 0
        self._started = time.perf_counter()
        self._ended_ns: int | None = None
        if self._capture:
            self._span.set_attribute("gen_ai.input.messages", _message("user", turn.prompt))

    def prompted(self, conversation_id: str, configuration: Configuration) -> None:
        self._prompts += 1
        self._answer = ""
        self._labels |= _given(
            {
                "gen_ai.response.model": configuration.applied("model"),
                "gen_ai.provider.name": configuration.applied("provider"),
            }
        )
        mode = _given({"harness.mode": configuration.applied("mode")})
        self._span.set_attributes({"gen_ai.conversation.id": conversation_id, **mode})

    def event(self, event: Event) -> None:
        if type(event) is Text:
            if self._capture and len(self._answer) < _CONTENT_CHARACTERS:
                self._answer += event.text
        elif type(event) is ToolCallStarted:
            self._start_tool(event)
        elif type(event) is ToolCallUpdated:
            self._update_tool(event)
        elif isinstance(event, Completed | Failed):
            self._finish(event)

    def released(self, cancel_latency: float | None) -> None:
        if cancel_latency is not None:
            self._span.set_attribute("harness.cancel.latency", cancel_latency)
            self._telemetry._cancel_latency.record(cancel_latency, self._labels)
        # Only now is the latency known, but the turn was over for its caller before.
        self._span.end(self._ended_ns)

    def _start_tool(self, call: ToolCallStarted) -> None:
        name = call.name or call.kind  # Not the title, which is often a whole command.
        self._tools[call.id] = span = self._telemetry._tracer.start_span(
            f"execute_tool {name}",
            trace.set_span_in_context(self._span),
            attributes={
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": name,
                "gen_ai.tool.call.id": call.id,
                "harness.tool.kind": call.kind,
            },
        )
        self._capture_tool(span, call, None)

    def _update_tool(self, call: ToolCallUpdated) -> None:
        if span := self._tools.get(call.id):
            self._capture_tool(span, call, call.output)
            if call.status in ("completed", "failed"):
                _end_tool(self._tools.pop(call.id), call.status)

    def _capture_tool(
        self, span: trace.Span, call: ToolCallStarted | ToolCallUpdated, output: str | None
    ) -> None:
        if self._capture:
            content = {
                "harness.tool.title": call.title,
                "gen_ai.tool.call.arguments": None
                if call.input is None
                else json.dumps(call.input),
                "gen_ai.tool.call.result": output,
            }
            for key, text in _given(content).items():
                span.set_attribute(key, text[:_CONTENT_CHARACTERS])

    def _finish(self, outcome: Completed | Failed) -> None:
        span, labels = self._span, self._labels
        while self._tools:
            _end_tool(self._tools.popitem()[1], "unfinished")
        self._ended_ns = time.time_ns()
        if isinstance(outcome, Completed):
            labels["harness.outcome"] = "completed"
            span.set_attribute("gen_ai.response.finish_reasons", [str(outcome.reason)])
            if outcome.usage:
                self._count_tokens(outcome.usage)
        elif isinstance(outcome.cause, TurnCancelled):
            labels["harness.outcome"] = "cancelled"  # The caller's own choice is no error.
        else:
            labels["harness.outcome"] = "failed"
            labels["error.type"] = type(outcome.cause).__name__
            # An agent's error message may quote the prompt.
            span.set_status(trace.StatusCode.ERROR, str(outcome.cause) if self._capture else None)
        span.set_attributes({**labels, "harness.prompts": self._prompts})
        if self._answer:
            reason = outcome.reason if isinstance(outcome, Completed) else "error"
            answer = _message("assistant", self._answer, finish_reason=reason)
            span.set_attribute("gen_ai.output.messages", answer)
        self._telemetry._duration.record(time.perf_counter() - self._started, labels)

    def _count_tokens(self, usage: TokenUsage) -> None:
        # The conventions count cached tokens as input. The total tells whether the agent did.
        cached = (usage.cached_read_tokens or 0) + (usage.cached_write_tokens or 0)
        apart = usage.total_tokens >= usage.input_tokens + usage.output_tokens + cached
        tokens = {"input": usage.input_tokens + cached * apart, "output": usage.output_tokens}
        for kind, count in tokens.items():
            self._span.set_attribute(f"gen_ai.usage.{kind}_tokens", count)
            self._telemetry._tokens.record(count, self._labels | {"gen_ai.token.type": kind})
        details = {
            "gen_ai.usage.cache_read.input_tokens": usage.cached_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cached_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.thought_tokens,
        }
        self._span.set_attributes(_given(details))


def _end_tool(span: trace.Span, status: str) -> None:
    span.set_attribute("harness.outcome", status)
    if status == "failed":
        span.set_attribute("error.type", "tool_error")
        span.set_status(trace.StatusCode.ERROR)
    span.end()


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def _message(role: str, text: str, **more: str) -> str:
    parts = [{"type": "text", "content": text[:_CONTENT_CHARACTERS]}]
    return json.dumps([{"role": role, "parts": parts, **more}], ensure_ascii=False)
