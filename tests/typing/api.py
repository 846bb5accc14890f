"""The public API as a user's strict type checker sees it. mypy checks this; nothing runs it.

A line with `type: ignore` is a mistake that must be caught: an ignore that is not needed fails.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict, assert_never, assert_type

import attrs
import trio

import harness
from harness.otel import OpenTelemetry


@attrs.frozen
class Verdict:
    approve: bool


@dataclass
class Finding:
    line: int


class Summary(TypedDict):
    title: str


async def permit(request: harness.PermissionRequest) -> bool:
    assert_type(request.paths, tuple[str, ...])
    return request.kind == "read"


async def answer(question: harness.Question) -> Mapping[str, Any] | None:
    return {"text": question.message}


async def lookup(ticket: int) -> str:
    assert_type(harness.current_call().principal, str | None)
    raise harness.ToolError(f"no ticket {ticket}")


class Audit(harness.TurnObserver):
    def __init__(self, turn: harness.TurnInfo) -> None:
        assert_type(turn.session, str | None)


class Mine(harness.Runtime):
    id = "mine"

    @asynccontextmanager
    async def connect(self, settings: harness.Settings) -> AsyncIterator[harness.Command]:
        yield harness.Command(["mine"], settings.env, settings.workspace)


@asynccontextmanager
async def dial() -> AsyncIterator[trio.SocketStream]:
    yield await trio.open_unix_socket("agent.sock")


async def opening(transport: harness.Transport) -> None:
    settings = harness.Settings(
        workspace="repo",
        timeout=timedelta(minutes=1),
        provider=harness.Provider(base_url="https://example.com", api_key="key"),
        permissions=harness.Policy("edit", deny=[harness.Rule(path=".env")]),
        mcp_servers=[harness.StdioServer("a", ["a"]), harness.HttpServer("b", "https://b")],
        pool=harness.Pool(max_processes=2, session_ttl=timedelta(hours=1)),
    )
    assert_type(settings.timeout, float)
    assert_type(settings.workspace, Path)
    settings.timeout = 1  # type: ignore[misc]

    harness.open_client(["agent", Path("script")], settings, observer=Audit)
    harness.open_client(Mine(), permissions=permit, on_question=answer, tools=[lookup])
    harness.open_client(harness.WebSocket("wss://host", headers={"A": "b"}))
    harness.open_client(harness.OverTransport(dial), observer=OpenTelemetry())
    harness.open_client(transport)
    harness.open_client(3)  # type: ignore[arg-type]
    harness.open_client("goose", timout=5)  # type: ignore[call-arg]
    harness.open_client("goose", permissions="readonly")  # type: ignore[arg-type]

    async with harness.open_client("goose", workspace=Path(), timeout=60) as client:
        assert_type(client, harness.Client)
        assert_type(client.scoped("tenant"), harness.Client)
        assert_type(client.is_alive(), bool)
        assert_type(client.notices(), list[harness.Notice])
        assert_type(client.statistics(), harness.Statistics)
        assert_type(await client.harness_info(), harness.HarnessInfo | None)
        assert_type(await client.protocol_version(), int)


async def calling(client: harness.Client) -> None:
    prompt = client.prompt().session("s").principal("ada").user("Hi").wait_if_busy(timedelta(0))
    prompt = prompt.options(timeout=5, model="m").options(harness.Options(mode="plan"))
    prompt = prompt.attach("a.png").attach(Path("a")).attach(b"", mime_type="image/png")
    assert_type(prompt.attach(harness.Attachment("resource", text="")), harness.Prompt)
    prompt.options(workspace="elsewhere")  # type: ignore[call-arg]

    response = await prompt.call()
    assert_type(response, harness.Response[None])
    assert_type(response.content, str)
    assert_type(response.completion.usage, harness.TokenUsage | None)
    assert_type((await prompt.call(output=Verdict)).output, Verdict)
    assert_type((await prompt.call(output=Finding, repairs=0)).output.line, int)
    assert_type((await prompt.call(output=Summary)).output["title"], str)
    assert_type((await prompt.call(output=list[Finding])).output, list[Finding])
    await prompt.call(output=Verdict(True))  # type: ignore[call-overload]


async def streaming(prompt: harness.Prompt) -> None:
    async with prompt.stream() as turn:
        async for text in turn.content():
            assert_type(text, str)
        async for event in turn:
            assert_type(event, harness.Event)
            if event.terminal:
                assert_type(event, harness.Completed | harness.Failed)
        turn.cancel()
    assert_type(turn.outcome, harness.Completed | harness.Failed | None)


def every_event(event: harness.Event) -> None:
    match event:
        case harness.Text(text) | harness.Thought(text) | harness.ModeChanged(text):
            assert_type(text, str)
        case harness.Attachment(data=data):
            assert_type(data, bytes | None)
        case harness.ToolCallStarted(locations=locations):
            assert_type(locations, tuple[harness.Location, ...])
        case harness.ToolCallUpdated(diffs=diffs):
            assert_type(diffs, tuple[harness.Diff, ...])
        case harness.PlanUpdated(entries):
            assert_type(entries, tuple[harness.PlanEntry, ...])
        case harness.ConfigChanged(options):
            assert_type(options, tuple[harness.ConfigOption, ...])
        case harness.UsageUpdated(cost=cost):
            assert_type(cost, harness.Cost | None)
        case harness.Completed(reason):
            assert_type(reason, harness.StopReason | str)
        case harness.Failed(cause):
            assert_type(cause, harness.HarnessError)
        case _:
            assert_never(event)


async def sessions(client: harness.Client) -> None:
    configuration = (await client.open_session("s", principal="ada")).configuration
    assert_type(configuration.applied("model"), str | None)
    assert_type(configuration.resolutions["model"], harness.Resolution)
    assert_type(await client.sessions.supports(harness.Operation.LOAD), bool)
    assert_type(client.sessions.opened(), list[harness.Session])
    assert_type(await client.sessions.names(), dict[str, str])
    assert_type(await client.sessions.list(), list[harness.StoredSession])
    assert_type(await client.sessions.load("s", "id"), list[harness.Event | harness.UserText])
    assert_type(await client.sessions.resume("s", "id"), harness.Session)
    assert_type(await client.sessions.fork("s", "t"), harness.Session)
    await client.sessions.delete("id")
    await client.sessions.close("s")


def errors(error: harness.HarnessError) -> None:
    assert_type(error.partial, str)
    match error:
        case harness.AgentError(code=code):
            assert_type(code, int)
        case harness.ConnectionLost(exit_status=status):
            assert_type(status, int | None)
        case harness.UnsupportedOption(offered=offered):
            assert_type(offered, tuple[str, ...])
        case harness.InvalidOutput(reason=word) | harness.UnsupportedOperation(method=word):
            assert_type(word, str)
