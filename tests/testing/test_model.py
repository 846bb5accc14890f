import contextlib
import json

import httpx
import pytest
import trio
import trio.testing

from harness.testing import Reply, ScriptedModel, ToolUse

DIALECTS = ["chat", "responses", "anthropic", "gemini"]
GREETING = "Hello from the scripted model."
HELLO = [("user", "hello")]


def wire_message(dialect, role, text):
    if dialect == "gemini":
        result = {"functionResponse": {"name": "write", "response": {"output": text}}}
        part = result if role == "tool" else {"text": text}
        return {"role": "model" if role == "assistant" else "user", "parts": [part]}
    if role == "tool" and dialect == "responses":
        return {"type": "function_call_output", "output": text}
    if role == "tool" and dialect == "anthropic":
        return {"role": "user", "content": [{"type": "tool_result", "content": text}]}
    return {"role": role, "content": text}


def wire_request(model, messages, dialect="chat", *, stream=False, key="scripted-key", **extra):
    items = [wire_message(dialect, role, text) for role, text in messages]
    body = {"model": "scripted-b", "stream": stream}
    headers = {"authorization": f"Bearer {key}"}
    if dialect == "chat":
        path = "/chat/completions"
        body["messages"] = [{"role": "system", "content": "Be brief."}, *items]
        body["tools"] = [{"type": "function", "function": {"name": "write"}}]
    elif dialect == "responses":
        path = "/responses"
        body |= {"instructions": "Be brief.", "input": items}
        body["tools"] = [{"type": "function", "name": "write"}]
    elif dialect == "anthropic":
        path, headers = "/v1/messages?beta=true", {"x-api-key": key}
        body |= {"system": "Be brief.", "messages": items, "tools": [{"name": "write"}]}
    else:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        path, headers = f"/v1beta/models/scripted-b:{method}", {"x-goog-api-key": key}
        body = {"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": items}
        body["tools"] = [{"functionDeclarations": [{"name": "write"}]}]
    return httpx.Request("POST", model.base_url + path, headers=headers, json=body | extra)


@pytest.fixture
async def client():
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=None) as client:
        yield client


@pytest.fixture
async def model():
    async with ScriptedModel().serving() as model:
        yield model


@pytest.fixture
def ask(client, model):
    return lambda *args, **kwargs: client.send(wire_request(model, *args, **kwargs))


def said(response):
    return response.json()["choices"][0]["message"]["content"]


def events(response):
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def values(document, key):
    """Every value under `key`, at any depth, in order."""
    if isinstance(document, list):
        return [value for item in document for value in values(item, key)]
    if isinstance(document, dict):
        return ([document[key]] if key in document else []) + values([*document.values()], key)
    return []


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_request_is_recorded(ask, model, dialect):
    response = await ask([*HELLO, ("assistant", "hi"), ("user", "again")], dialect)
    assert GREETING in response.text
    (request,) = model.requests
    assert (request.dialect, request.model, request.tools) == (dialect, "scripted-b", ("write",))
    assert request.text == "Be brief.\nhello\nhi\nagain"
    assert [role for role, _ in request.messages] == ["system", "user", "assistant", "user"]
    assert request.api_key == "scripted-key"
    assert "scripted-key" not in repr(request)
    assert not request.hung_up.is_set()


@pytest.mark.parametrize(
    ("dialect", "text_key", "pieces", "usage_key"),
    [
        ("chat", "content", ["one", "twö\n"], "completion_tokens"),
        ("responses", "delta", ["hmm", "one", "twö\n"], "output_tokens"),
        ("anthropic", "text", ["", "one", "twö\n"], "output_tokens"),
        ("gemini", "text", ["hmm", "one", "twö\n", ""], "candidatesTokenCount"),
    ],
)
async def test_stream(ask, model, dialect, text_key, pieces, usage_key):
    model.on("hello", Reply(["one", "twö\n"], thought="hmm"))
    response = await ask(HELLO, dialect, stream=True)
    assert values(events(response), text_key) == pieces
    assert response.text.index("hmm") < response.text.index('"one"')
    assert values(events(response), usage_key)[-1] == 10


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_replies_follow_tool_results(ask, model, dialect, stream):
    calls = [Reply(tool=ToolUse("write", {"path": path})) for path in ("a.txt", "b.txt")]
    model.on("write it", *calls)
    messages = [*HELLO, ("tool", "stale"), ("user", "please write it")]
    for expected in ["a.txt", "b.txt", '"done"']:
        assert expected in (await ask(messages, dialect, stream=stream)).text
        messages.append(("tool", "written"))
    assert [len(request.tool_results) for request in model.requests] == [0, 1, 2]
    assert "written" in model.requests[1].tool_results[0]


async def test_last_reply_repeats_and_may_be_a_function(ask, model):
    model.on("hello", lambda request: Reply(request.model))
    assert said(await ask([*HELLO, ("tool", "x"), ("tool", "y")])) == "scripted-b"


async def test_ids_are_unique(ask, model):
    model.on("hello", Reply(tool=ToolUse("write")))
    ids = values([(await ask(HELLO)).json() for _ in range(2)], "id")
    assert len(set(ids)) == len(ids) == 4


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        (["red then blue"], "blue"),
        (["blue then red"], "red"),
        (["dark red"], "dark red"),
        (["red", "plain"], GREETING),
        (["red", "<system-reminder>\nblue\n</system-reminder>"], "red"),
        (["red", "Your last response hit the output token limit (stop reason: length)."], "red"),
        (["red\n[Request interrupted by user]\nplain"], GREETING),
        (["red\n<turn-context>x</turn-context>\nplain\n<turn-context>x</turn-context>"], GREETING),
        (["red\n<turn-context>blue</turn-context>"], "red"),
        (["<b>red</b>"], "red"),
    ],
)
async def test_latest_trigger_of_latest_prompt_wins(ask, model, prompts, expected):
    for trigger in ["red", "blue", "dark red"]:
        model.on(trigger, Reply(trigger))
    assert said(await ask([("user", prompt) for prompt in prompts])) == expected


async def test_namespaced_and_custom_tools(ask, model):
    model.on("hello", Reply(tool=ToolUse("mcp__echo.say")), Reply(tool=ToolUse("patch", "+x")))
    tools = [{"type": "namespace", "name": "mcp__echo", "tools": [{"type": "x", "name": "say"}]}]
    (call,) = (await ask(HELLO, "responses", tools=tools)).json()["output"]
    assert model.requests[0].tools == ("mcp__echo.say",)
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "mcp__echo", "say")
    (call,) = (await ask([*HELLO, ("tool", "x")], "responses")).json()["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", "+x")


@pytest.mark.parametrize(
    ("dialect", "key", "reason"),
    [
        ("chat", "finish_reason", "length"),
        ("responses", "reason", "max_output_tokens"),
        ("anthropic", "stop_reason", "max_tokens"),
        ("gemini", "finishReason", "MAX_TOKENS"),
    ],
)
async def test_truncated(ask, model, dialect, key, reason):
    model.on("hello", Reply("cut", truncated=True))
    assert values(events(await ask(HELLO, dialect, stream=True)), key)[-1] == reason


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_errors(ask, model, dialect):
    model.on("hello", Reply("overloaded", status=503))
    assert (await ask(HELLO, dialect, key="wrong")).status_code == 401
    model.api_key = None
    response = await ask(HELLO, dialect, key="wrong", stream=True)
    assert (response.status_code, response.json()["error"]["message"]) == (503, "overloaded")


async def test_side_requests_are_answered_but_not_listed(ask, client, model):
    model.on("hello", Reply(status=500))
    assert said(await ask(HELLO, tools=[])) == "Scripted title"
    schema = {"type": "object", "properties": {"outcome": {"enum": ["allow", "deny"]}}}
    review = await ask(HELLO, "responses", text={"format": {"schema": schema}})
    assert values(review.json(), "text") == ['{"outcome": "deny"}']
    count = await client.post(f"{model.base_url}/messages/count_tokens", json={})
    assert count.json() == {"input_tokens": 100}
    listing = await client.get(f"{model.base_url}/v1/models?limit=9")
    assert values(listing.json(), "id") == ["scripted-a", "scripted-b"]
    assert model.requests == []


async def test_bad_requests_leave_it_serving(ask, client, model):
    for content in ["{", "[]", "{}"]:
        response = await client.post(f"{model.base_url}/responses", content=content)
        assert response.status_code == 400
    assert (await client.head(model.base_url)).status_code == 404
    async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(model.base_url).port) as stream:
        await stream.send_all(b"nonsense\r\n\r\n")
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 400")
    assert said(await ask(HELLO)) == GREETING


@pytest.mark.parametrize("reply", [Reply("one", hang=True), Reply(["one", "two"], pause=60)])
async def test_hang_up_is_seen(client, model, reply):
    model.on("hello", reply)
    response = await client.send(wire_request(model, HELLO, stream=True), stream=True)
    lines = response.aiter_lines()
    while '"one"' not in await anext(lines):
        pass
    await trio.testing.wait_all_tasks_blocked()
    assert not model.requests[0].hung_up.is_set()
    await response.aclose()
    with trio.fail_after(10):
        await model.requests[0].hung_up.wait()
    with pytest.raises(httpx.ReadError):
        async for line in lines:
            assert "two" not in line


async def test_pause_follows_each_chunk(ask, model, mock_clock):
    mock_clock.autojump_threshold = 0.05
    model.on("hello", Reply(["one", "two"], pause=60))
    await ask(HELLO, stream=True)
    assert trio.current_time() == 120


async def test_leaving_drops_open_connections(client):
    model = ScriptedModel(default=Reply(hang=True))
    async with model.serving():
        request = wire_request(model, HELLO, stream=True)
        response = await client.send(request, stream=True)
    with pytest.raises(httpx.TransportError):
        await response.aread()
    with pytest.raises(httpx.ConnectError):
        await client.send(request)
    assert not model.requests[0].hung_up.is_set()


@pytest.mark.parametrize("cancelled", [False, True])
async def test_exception_comes_out_as_itself(cancelled):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught, trio.CancelScope() as scope:
        async with ScriptedModel().serving():
            if cancelled:
                scope.cancel()
            raise error
    assert caught.value is error
    assert error.__context__ is None


async def test_cancellation_passes_through(autojump_clock):
    with trio.move_on_after(1) as scope:
        async with ScriptedModel().serving():
            await trio.sleep_forever()
    assert scope.cancelled_caught


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="serving"):
        _ = ScriptedModel().base_url
    with pytest.raises(ValueError, match="at least one reply"):
        ScriptedModel().on("hello")
    with pytest.raises(TypeError, match="must be a Reply"):
        ScriptedModel().on("hello", "hi")
    with pytest.raises(ValueError, match="status"):
        Reply(status=204)


async def test_a_reply_functions_exception_comes_out_as_itself(client):
    def reply(request):
        pytest.fail("mine")

    with pytest.raises(pytest.fail.Exception, match="mine"):
        async with ScriptedModel(default=reply).serving() as model:
            with contextlib.suppress(httpx.TransportError):
                await client.send(wire_request(model, HELLO))
            await trio.sleep_forever()


async def test_an_offer_of_a_websocket_finds_no_route(client, model):
    offer = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    offer["sec-websocket-key"] = "MDEyMzQ1Njc4OWFiY2RlZg=="
    assert (await client.get(f"{model.base_url}/responses", headers=offer)).status_code == 404


async def test_a_body_past_the_limit(ask, monkeypatch):
    monkeypatch.setattr("harness.testing._model.exchange.MAX_BODY_BYTES", 2**16)
    assert (await ask([("user", "x" * 2**22)])).status_code == 413
