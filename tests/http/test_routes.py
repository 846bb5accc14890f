import json
import logging

import pytest
import trio

import harness
from harness.http import Tokens, create_app
from harness.testing import Say, SayOptions, Stop

from .support import BOB, PATIENCE, TOKENS, open_site, raw_post, scripted, until

JSON = {"Content-Type": "application/json"}
both_routes = pytest.mark.parametrize("route", ["prompt", "stream"])


def error_of(response, status):
    body = response.json()
    assert response.status_code == status, body
    why = body.pop("error")
    id = response.headers["x-request-id"]
    assert body == {"content": None, "stopReason": None, "requestId": id}
    return why


async def test_a_prompt_is_answered_and_logged(caplog):
    caplog.set_level(logging.INFO)
    async with open_site(scripted().on("long", Say("é\r\n😀"), Stop("max_tokens"))) as site:
        response = await site.post("long", session=None, model=None)
        id = response.headers["x-request-id"]
        await until(
            lambda: f"requestId={id} caller='alice' POST '/api/acp/prompt' 200" in caplog.text
        )
    answer = {"content": "é\r\n😀", "stopReason": "max_tokens", "error": None, "requestId": id}
    assert response.json() == answer
    assert TOKENS["alice"] not in caplog.text


async def test_callers_and_the_application_are_kept_apart():
    async with open_site() as site:
        await site.client.prompt("the app's").session("s").call()
        await site.client.prompt("the app's, for alice").session("s").principal("alice").call()
        await site.post("alice's", session="s")
        assert (await site.http.get("sessions", headers=BOB)).json() == []
        assert (await site.http.delete("sessions/s", headers=BOB)).status_code == 204
        await site.post("bob's", session="s", headers=BOB)
        assert (await site.post("recall", session="s")).json()["content"] == "alice's"
        assert (await site.post("recall", session="s", headers=BOB)).json()["content"] == "bob's"

        assert (await site.http.delete("sessions/s")).status_code == 204
        assert (await site.post("recall", session="s")).json()["content"] == ""
        own = await site.client.prompt("recall").session("s").principal("alice").call()
        assert own.content == "the app's, for alice"


@pytest.mark.parametrize("lists", [True, False])
async def test_sessions_are_listed_by_name(lists, monkeypatch):
    async def stored(self, *, principal):
        return [
            harness.StoredSession(it.id, "Title", "2026") for it in self.opened(principal=principal)
        ]

    if lists:
        monkeypatch.setattr(harness.Sessions, "list", stored)
    async with open_site(scripted(operations=[])) as site:
        for name in ("b", None, "a" * 109):
            await site.post("hello", session=name)
        listed = (await site.http.get("sessions")).json()
    b, _, a = (params["sessionId"] for params in site.agent.params("session/prompt"))
    more = {"title": "Title", "updatedAt": "2026"} if lists else {"title": None, "updatedAt": None}
    assert listed == [
        {"name": "a" * 109, "sessionId": a, **more},
        {"name": "b", "sessionId": b, **more},
    ]


async def test_health_and_an_empty_list_start_no_agent():
    async with open_site() as site:
        health = await site.http.get("health", headers={"Authorization": ""})
        assert (health.status_code, health.json()) == (
            200,
            {"healthy": True, "runtime": "scripted"},
        )
        assert (await site.http.get("sessions")).json() == []
        assert (await site.http.delete("sessions/unused")).status_code == 204
        assert site.agent.starts == 0


async def test_health_tells_of_an_agent_that_cannot_start(tmp_path):
    async with open_site([str(tmp_path / "missing")]) as site:
        assert error_of(await site.post("hello"), 502) == "the turn failed"
        health = await site.http.get("health")
        assert (health.status_code, health.json()["healthy"]) == (503, False)


@both_routes
async def test_a_busy_session_is_a_409_and_closing_it_ends_its_turn(route):
    async def first():
        error_of(await site.post("hang", route, session="s"), 502)

    async with open_site() as site, trio.open_nursery() as nursery:
        nursery.start_soon(first)
        await site.prompted()
        assert "earlier turn" in error_of(await site.post("next", route, session="s"), 409)
        assert (await site.post("next", route, session="s", headers=BOB)).status_code == 200
        await site.http.delete("sessions/s")


@both_routes
async def test_a_full_pool_is_a_503_until_a_session_is_idle(route):
    pool = harness.Pool(max_processes=1, sessions_per_process=1)
    async with open_site(settings={"pool": pool}) as site:
        async with await site.raw(raw_post("prompt", prompt="hang", session="s")):
            await site.prompted()
            refused = await site.post("hello", route, headers=BOB)
        error_of(refused, 503)
        assert refused.headers["retry-after"] == "1"

        await until(lambda: not site.client.statistics().running_turns)
        with trio.fail_after(PATIENCE):
            while (response := await site.post("hello", route, headers=BOB)).status_code == 503:
                pass
        assert response.status_code == 200


@both_routes
async def test_what_a_failed_agent_said_is_only_in_the_log(route, caplog):
    async with open_site() as site:
        response = await site.post("break off" if route == "prompt" else "fail", route)
    assert error_of(response, 502) == "the turn failed"
    [line] = [line for line in caplog.messages if "private words" in line]
    assert response.json()["requestId"] in line


@pytest.mark.parametrize(
    ("timeout", "seconds"),
    [(0.05, 0.05), ("0.05", 0.05), ("PT0.05S", 0.05), ("50ms", 0.05), (None, 0.1)],
)
async def test_a_turn_times_out(timeout, seconds, caplog):
    async with open_site(max_timeout=0.1) as site:
        assert error_of(await site.post("hang", timeout=timeout), 502) == "the turn timed out"
    assert f"did not finish in {seconds} s" in caplog.text


@both_routes
async def test_hanging_up_before_any_text_cancels_the_turn(route, caplog):
    caplog.set_level(logging.INFO)
    async with open_site() as site:
        async with await site.raw(raw_post(route, prompt="hang")):
            await site.prompted()
        await site.cancelled()
        await until(lambda: "499 hung up" in caplog.text)


async def test_overrides():
    async with open_site(scripted().on("?", SayOptions()), allow_request_overrides=True) as site:
        chosen = await site.post("?", session="s", model="large", mode="plan")
        assert chosen.json()["content"] == "large plan"
        assert (await site.post("?", session="s")).json()["content"] == "small work"
        assert (
            error_of(await site.post("?", model="x"), 400) == "the agent does not offer that model"
        )
        assert "model must be a string" in error_of(await site.post("?", model=1), 400)


async def test_the_operators_wrong_model_is_not_the_callers_fault():
    async with open_site(settings={"model": "x"}) as site:
        error_of(await site.post("hello"), 502)


BAD_BODIES = [
    (b"", "not valid JSON"),
    (b'{"prompt": "\xff"}', "not valid JSON"),
    (b'{"prompt": "\\ud800"}', "not valid JSON"),
    (b"[" * 5000, "not valid JSON"),
    ([], "JSON object"),
    ({}, "prompt must not be empty"),
    ({"prompt": " \n"}, "prompt must not be empty"),
    ({"prompt": 1}, "prompt must be a string"),
    ({"prompt": "x" * 32_001}, "limit is 32000"),
    ({"prompt": "x", "sesion": "s"}, "did you mean 'session'"),
    *(({"prompt": "x", "session": name}, "1 to 109") for name in ("", "a" * 110, "a\n", "-a", 1)),
    *(({"prompt": "x", key: "plan"}, f"choose its {key}") for key in ("model", "provider", "mode")),
    *(
        ({"prompt": "x", "timeout": t}, "timeout must")
        for t in (0, -1, True, "soon", "PT", "P1M", [])
    ),
    ({"prompt": "x", "timeout": "1" * 300}, "at most 256"),
    ({"prompt": "x", "timeout": "PT10M1S"}, "timeout is 601 s"),
    ({"prompt": "x", "timeout": "11m"}, "timeout is 660 s"),
    ({"prompt": "x", "timeout": "P1DT1H"}, "timeout is 90000 s"),
]


@both_routes
async def test_bad_input_is_refused_with_its_cause(route):
    async with open_site() as site:
        for body, cause in BAD_BODIES:
            content = body if isinstance(body, bytes) else json.dumps(body)
            assert cause in error_of(
                await site.http.post(route, content=content, headers=JSON), 400
            )
        for headers in ({}, {"Content-Type": "text/plain"}, {**JSON, "Content-Encoding": "gzip"}):
            response = await site.http.post(route, content='{"prompt": "x"}', headers=headers)
            assert "Content-" in error_of(response, 415)
        assert "1 to 109" in error_of(await site.http.delete("sessions/a%2Fb"), 400)
        error_of(await site.http.get(route), 405)
        error_of(await site.http.get("elsewhere"), 404)
        assert site.agent.starts == 0


async def test_the_longest_prompt_fits_however_it_is_written():
    body = json.dumps({"prompt": "😀" * 32_000}).encode("utf-8-sig")
    headers = {"Content-Type": "Application/JSON; charset=utf-8"}
    async with open_site() as site:
        response = await site.http.post("prompt", content=body, headers=headers)
    assert response.json()["content"] == "😀" * 32_000


async def test_an_oversized_body_is_refused_before_it_is_sent():
    async with open_site() as site, await site.raw(raw_post("prompt", length=10**12)) as stream:
        assert b"".join([data async for data in stream]).startswith(b"HTTP/1.1 413")


async def test_a_caller_who_is_still_sending_gets_the_refusal(caplog):
    async def chunks():
        for _ in range(100):
            yield b" " * 50_000

    caplog.set_level(logging.INFO)
    async with open_site() as site:
        for content in (chunks(), b" " * 5_000_000):
            response = await site.http.post("prompt", content=content, headers=JSON)
            assert "32000 characters" in error_of(response, 413)
        await until(lambda: caplog.text.count("'/api/acp/prompt' 413") == 2)


async def test_a_body_that_never_comes_is_a_408(monkeypatch):
    monkeypatch.setattr("harness.http._bodies._UPLOAD_SECONDS", 0.01)
    async with open_site() as site, await site.raw(raw_post("prompt", length=10)) as stream:
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"authenticate": None}, "nobody could call"),
        ({"authenticate": "tokens.toml"}, "authenticate must"),
        ({"allow_unauthenticated": "false"}, "true or false"),
        ({"path": "api"}, "path must"),
        ({"allowed_hosts": "example.com"}, "a list"),
        ({"allowed_hosts": ["example.com:80"]}, "no scheme or port"),
        ({"max_prompt_chars": 0}, "max_prompt_chars"),
        ({"max_timeout": "long"}, "max_timeout"),
    ],
)
async def test_bad_settings(keywords, cause):
    async with harness.open_client(scripted()) as client:
        with pytest.raises(ValueError, match=cause):
            create_app(client, **{"authenticate": Tokens(TOKENS), **keywords})
