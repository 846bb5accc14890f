"""Per-user credentials, with an HTTP client in the agent's place."""

import json
import logging
import socket
from contextlib import asynccontextmanager, suppress

import httpx2
import pytest
import trio
from mcp.client.oauth import InMemoryOAuthStore, OAuthApp
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

import harness
from harness.testing import ScriptedAgent

from .mcp_peers import Tracker, call, post, routes, serving

PING = {"jsonrpc": "2.0", "id": 7, "method": "ping"}
TOKEN = "token-0123456789"


async def bearer(server, principal):
    return {"Authorization": f"Bearer {TOKEN}-{principal}"}


async def echo(request):
    seen = {"headers": dict(request.headers), "url": str(request.url.path), **request.query_params}
    headers = {"set-cookie": f"seen={request.headers.get('x-user')}", "mcp-session-id": "m1"}
    return JSONResponse(seen, headers=headers)


def upstream(endpoint):
    return serving(lambda _: Starlette(routes=[Route("/mcp", endpoint, methods=["GET", "POST"])]))


@asynccontextmanager
async def proxied(url, auth=bearer, principals=("ann",), **headers):
    agent, server = ScriptedAgent(), harness.HttpServer("tracker", url, headers)
    async with harness.open_client(agent, mcp_servers=[server], mcp_auth=auth) as client:
        for number, principal in enumerate(principals):
            await client.open_session(f"s{number}", principal=principal)
        yield client, *routes(agent, "tracker")
    assert url not in json.dumps(agent.received)
    assert TOKEN not in json.dumps(agent.received)


async def failure(url):
    answer = (await post(url, json=PING)).json()
    assert answer["id"] == 7
    return answer["error"]["message"].removeprefix("MCP server 'tracker' failed: ")


async def test_without_a_hook_servers_are_given_as_they_are():
    agent = ScriptedAgent()
    servers = [
        harness.StdioServer("files", ["/bin/server", "-v"], {"LEVEL": "2"}),
        harness.HttpServer("docs", "https://docs.example/mcp", {"X-Key": "k"}),
    ]
    async with harness.open_client(agent, mcp_servers=servers) as client:
        await client.open_session("s")
    files, docs = agent.params("session/new")[0]["mcpServers"]
    assert (files["command"], files["args"]) == ("/bin/server", ["-v"])
    assert files["env"] == [{"name": "LEVEL", "value": "2"}]
    assert (docs["url"], docs["headers"]) == (servers[1].url, [{"name": "X-Key", "value": "k"}])


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_oauth_for_two_users_with_a_refresh(mode, caplog):
    caplog.set_level(logging.DEBUG)
    callback = "https://app.example/oauth/{issuer_hash}/callback"
    oauth = OAuthApp("test", store=InMemoryOAuthStore(), redirect_uri=callback)

    async def auth(server, principal):
        return oauth.auth(server.url, user_id=principal)

    async with (
        Tracker(streams=False).serving() as tracker,  # This client leaks a generator on a stream.
        proxied(tracker.url, auth, ["ann", "bob"]) as (_, ann, bob),
    ):
        await tracker.sign_in(oauth, "ann")
        assert await call(ann, "whoami", mode) == "signed in as ann"
        assert await failure(bob) == "The MCP server requires authorization"
        await tracker.sign_in(oauth, "bob")
        assert await call(bob, "whoami", mode) == "signed in as bob"
        tracker.expire("ann")
        assert await call(ann, "whoami", mode) == "signed in as ann"
    assert len(set(tracker.calls)) == 3
    assert not [token for token in tracker.issued if token in caplog.text]


async def test_what_is_passed_on_in_each_direction(caplog):
    caplog.set_level(logging.INFO)
    asked = []

    async def auth(server, principal):
        asked.append((server.name, principal))
        return {"x-user": principal, "Authorization": f"Bearer {len(asked)}"}

    claims = {"authorization": "mine", "x-user": "root", "x-other": "1", "mcp-session-id": "m1"}
    fixed = {"Authorization": "shared", "x-team": "core"}
    async with upstream(echo) as origin:
        url = origin.replace("//", "//team:password@") + f"/mcp?key={TOKEN}"
        async with proxied(url, auth, ["ann", "bob"], **fixed) as (_, ann, bob):
            answers = [await post(f"{to}?key=1", headers=claims) for to in (ann, bob, ann)]
            async with httpx2.AsyncClient(trust_env=False) as client:
                assert (await client.request("TRACE", ann)).status_code == 405
    assert asked == [("tracker", "ann"), ("tracker", "bob"), ("tracker", "ann")]
    assert {answer.json()["key"] for answer in answers} == {TOKEN}
    seen = [answer.json()["headers"] for answer in answers]
    assert [(each["authorization"], each["x-user"], each.get("cookie")) for each in seen] == [
        ("Bearer 1", "ann", None),
        ("Bearer 2", "bob", None),
        ("Bearer 3", "ann", "seen=ann"),
    ]
    assert (seen[0]["x-team"], seen[0]["mcp-session-id"]) == ("core", "m1")
    assert "x-other" not in seen[0]
    assert answers[0].headers["mcp-session-id"] == "m1"
    assert "set-cookie" not in answers[0].headers
    assert "<MCP server tracker>" in caplog.text
    assert TOKEN not in caplog.text
    assert logging.getLogger("httpx2").filters == []


async def test_none_leaves_the_servers_own_headers():
    async def nothing(server, principal):
        assert principal is None

    async with (
        upstream(echo) as origin,
        proxied(f"{origin}/mcp", nothing, [None], Authorization=TOKEN) as (_, url),
    ):
        assert (await post(url)).json()["headers"]["authorization"] == TOKEN


async def test_a_route_lasts_until_its_principals_last_session_closes():
    async with (
        upstream(echo) as origin,
        proxied(f"{origin}/mcp", bearer, ["ann", "ann", "bob"]) as (client, first, second, bob),
    ):
        assert first == second != bob
        await client.sessions.close("s0", principal="ann")
        assert (await post(first)).status_code == 200
        await client.sessions.close("s1", principal="ann")
        assert [(await post(url)).status_code for url in (first, bob)] == [404, 200]


class Stream:
    """Sends one event, and then waits for a hang-up or breaks off."""

    def __init__(self, breaks=False):
        self.breaks, self.hung_up = breaks, trio.Event()

    async def __call__(self, scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"data: 1\n\n", "more_body": True})
        while not self.breaks and (await receive())["type"] != "http.disconnect":
            pass
        self.hung_up.set()


@pytest.mark.parametrize("ended_by", ["agent", "session", "server"])
async def test_a_stream_flows_until_any_side_ends_it(ended_by):
    stream = Stream(breaks=ended_by == "server")
    async with upstream(stream) as origin, proxied(f"{origin}/mcp") as (client, url):
        async with (
            httpx2.AsyncClient(trust_env=False, timeout=None) as agent,
            agent.stream("GET", url) as response,
        ):
            chunks = response.aiter_raw()
            assert await anext(chunks) == b"data: 1\n\n"
            if ended_by == "session":
                await client.sessions.close("s0", principal="ann")
            with trio.CancelScope() as hanging_up:
                if ended_by == "agent":
                    hanging_up.cancel()
                with pytest.raises(httpx2.RemoteProtocolError):
                    await anext(chunks)
        await stream.hung_up.wait()


async def test_a_challenge_never_reaches_the_agent(caplog):
    async def challenge(request):
        return Response(f"bad {TOKEN}", 401, {"www-authenticate": "Bearer"})

    async with upstream(challenge) as origin, proxied(f"{origin}/mcp") as (_, url):
        assert await failure(url) == "it refused the credentials with HTTP 401"
        notified = await post(url, json={"jsonrpc": "2.0", "method": "notifications/initialized"})
    assert notified.status_code == 502
    assert TOKEN not in notified.text + caplog.text
    assert "MCP server 'tracker' failed for 'ann': it refused" in caplog.text


async def test_credentials_follow_a_redirect_only_within_the_origin():
    async def leave(request):
        return RedirectResponse(f"{origin}/mcp")

    async with upstream(echo) as origin, upstream(leave) as other:
        async with proxied(f"{origin}/mcp/") as (_, url):
            seen = (await post(url)).json()
        assert (seen["url"], seen["headers"]["authorization"]) == ("/mcp", f"Bearer {TOKEN}-ann")
        async with proxied(f"{other}/mcp") as (_, url):
            assert "redirects to another origin" in await failure(url)


@pytest.mark.parametrize(
    ("outcome", "told"),
    [
        (KeyError(TOKEN), "KeyError"),
        (TOKEN, "mcp_auth must return an httpx2.Auth, headers or None, not builtins.str"),
        ({"X-Key": f"{TOKEN}\n"}, "mcp_auth()['X-Key'] is not a valid HTTP header"),
        ({"X-Key": TOKEN}, "all attempts to connect to 127.0.0.1"),
    ],
)
async def test_a_failure_names_its_cause_and_no_credential(outcome, told, caplog):
    async def auth(server, principal):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with proxied(f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp", auth) as (_, url):
            assert (await failure(url)).startswith(told)
    assert told in caplog.text
    assert TOKEN not in caplog.text


def test_ctrl_c_in_the_loopback_server_comes_out_as_itself():
    async def interrupted(server, principal):
        raise KeyboardInterrupt

    async def main():
        async with upstream(echo) as origin, proxied(origin, interrupted) as (_, url):
            with suppress(httpx2.TransportError):
                await post(url)
            await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)


async def test_an_oversized_request_is_refused(monkeypatch):
    monkeypatch.setattr("harness._host.mcp_proxy.MESSAGE_BYTES", 2**16)
    async with upstream(echo) as origin, proxied(f"{origin}/mcp") as (_, url):
        assert (await post(url, content=b" " * 2**22)).status_code == 413


@pytest.mark.parametrize("hangs", [False, True])
async def test_sessions_that_the_agent_left_open_are_ended_upstream(hangs):
    ids, deleted = iter(["m1", "m2"]), []

    async def endpoint(request):
        headers = request.headers
        if request.method == "DELETE":
            names = ["mcp-session-id", "mcp-protocol-version", "authorization"]
            deleted.append([headers.get(name) for name in names])
            while (
                hangs and len(deleted) > 1 and (await request.receive())["type"] == "http.request"
            ):
                pass
        return Response(headers={"mcp-session-id": headers.get("mcp-session-id") or next(ids)})

    route = Route("/mcp", endpoint, methods=["POST", "DELETE"])
    async with serving(lambda _: Starlette(routes=[route])) as origin:
        async with proxied(f"{origin}/mcp") as (_, ann):
            await post(ann)
            await post(ann)
            await post(ann, headers={"mcp-session-id": "m2", "mcp-protocol-version": "2025-11-25"})
            async with httpx2.AsyncClient(trust_env=False) as agent:
                await agent.delete(ann, headers={"mcp-session-id": "m1"})
    token = f"Bearer {TOKEN}-ann"
    assert deleted == [["m1", None, token], ["m2", "2025-11-25", token]]
