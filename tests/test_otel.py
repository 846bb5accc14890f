"""Traces and metrics, as OpenTelemetry's SDK exports them."""

import json
import subprocess
import sys

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import harness
from harness.otel import OpenTelemetry
from harness.testing import Fail, OnCancel, Say, ScriptedAgent, Sleep, Stop, Tool, Update


class Collector:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.traces = TracerProvider(shutdown_on_exit=False)
        self.traces.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)

    def client(self, *steps, capture_content=False, **settings):
        observer = OpenTelemetry(
            tracer_provider=self.traces, meter_provider=self.meters, capture_content=capture_content
        )
        return harness.open_client(ScriptedAgent(*steps), observer=observer, **settings)

    def spans(self, prefix=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(prefix)]

    def points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [
            point for each in scope.metrics if each.name == name for point in each.data.data_points
        ]


@pytest.fixture
def collector(caplog):
    yield Collector()
    assert caplog.get_records("call") == []  # An observer's exceptions are only logged.


async def test_a_turn_and_its_tools(collector):
    usage = {"inputTokens": 3, "outputTokens": 5, "cachedReadTokens": 90, "totalTokens": 98}
    steps = Tool("cat", "read"), Tool("make", "execute", status="failed"), Stop(usage=usage)
    async with collector.client(*steps, model="LARGE") as client:
        with collector.traces.get_tracer("app").start_as_current_span("request") as caller:
            await client.prompt("Go").session("s").call()
        conversation = (await client.open_session("s")).id
    [turn] = collector.spans("invoke_agent scripted")
    assert (turn.parent, turn.kind) == (caller.get_span_context(), SpanKind.CLIENT)
    assert dict(turn.attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "scripted",
        "gen_ai.provider.name": "scripted",
        "gen_ai.request.model": "LARGE",
        "gen_ai.response.model": "large",
        "gen_ai.conversation.id": conversation,
        "gen_ai.response.finish_reasons": ("end_turn",),
        "gen_ai.usage.input_tokens": 93,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 90,
        "harness.session.name": "s",
        "harness.mode": "work",
        "harness.outcome": "completed",
        "harness.prompts": 1,
    }
    assert [(s.name, s.parent, s.status.status_code) for s in collector.spans("execute_tool")] == [
        ("execute_tool read", turn.context, StatusCode.UNSET),
        ("execute_tool execute", turn.context, StatusCode.ERROR),
    ]
    tokens = collector.points("gen_ai.client.token.usage")
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in tokens} == {"input": 93, "output": 5}
    [duration] = collector.points("gen_ai.client.operation.duration")
    assert (duration.count, duration.attributes["gen_ai.response.model"]) == (1, "large")


async def test_turns_at_once_keep_their_own_parents(collector, autojump_clock):
    async def work(name):
        with collector.traces.get_tracer("app").start_as_current_span(name):
            await client.prompt("Go").session(name).call()

    async with collector.client(Sleep(1)) as client, trio.open_nursery() as nursery:
        for name in "abc":
            nursery.start_soon(work, name)
    names = {span.context.span_id: span.name for span in collector.spans()}
    turns = collector.spans("invoke_agent")
    pairs = [(names[t.parent.span_id], t.attributes["harness.session.name"]) for t in turns]
    assert sorted(pairs) == [("a", "a"), ("b", "b"), ("c", "c")]


@pytest.mark.parametrize(("agent_takes", "latency"), [(2, 2), (60, 5)])
async def test_a_cancel_has_its_latency(collector, autojump_clock, agent_takes, latency):
    call = Update({"sessionUpdate": "tool_call", "toolCallId": "1", "title": "sleep"})
    async with collector.client(OnCancel([Sleep(agent_takes)]), call, Sleep()) as client:
        with trio.move_on_after(1):
            await client.prompt("Go").call()
        await trio.sleep(10)
    tool, turn = collector.spans()
    assert tool.attributes["harness.outcome"] == "unfinished"
    assert tool.end_time <= turn.end_time
    assert (turn.attributes["harness.outcome"], turn.status.is_ok) == ("cancelled", True)
    assert turn.attributes["harness.cancel.latency"] == latency
    assert [point.sum for point in collector.points("harness.cancel.latency")] == [latency]


async def test_every_turn_ends_its_span(collector, autojump_clock):
    async with collector.client(OnCancel([Sleep()]), Sleep()) as client:
        prompt = client.prompt("Go").session("s")
        with pytest.raises(harness.UnsupportedOption):
            await prompt.options(model="absent").call()
        with pytest.raises(harness.TurnTimeout):
            await prompt.call()
        with pytest.raises(harness.SessionBusy):
            await prompt.wait_if_busy(0).call()
    assert {
        (s.attributes["error.type"], s.attributes["harness.prompts"]) for s in collector.spans()
    } == {
        ("UnsupportedOption", 0),
        ("TurnTimeout", 1),
        ("SessionBusy", 0),
    }
    assert all(span.status.status_code is StatusCode.ERROR for span in collector.spans())


@pytest.mark.parametrize("capture", [False, True])
async def test_content_is_recorded_only_when_asked_for(collector, capture):
    steps = Tool("private-1", input="private-2", output="private-3"), Say("private-4")
    async with collector.client(*steps, Fail("private-5"), capture_content=capture) as client:
        with pytest.raises(harness.AgentError):
            await client.prompt("private-6").call()
    exported = "".join(span.to_json() for span in collector.spans())
    exported += collector.reader.get_metrics_data().to_json()
    assert [f"private-{number}" in exported for number in range(1, 7)] == [capture] * 6
    if capture:
        [message] = json.loads(collector.spans()[-1].attributes["gen_ai.input.messages"])
        assert message == {"role": "user", "parts": [{"type": "text", "content": "private-6"}]}


def test_features_are_not_imported_until_used():
    lazy = (
        "opentelemetry",
        "trio_jsonrpc",
        "trio_websocket",
        "harness.output",
        "harness.attachments",
    )
    program = f"import sys, harness; print([name for name in {lazy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
