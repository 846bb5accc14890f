import functools
import time
from contextlib import asynccontextmanager

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Route

from harness._util.groups import open_service_nursery
from harness.http import Jwt, Tokens, host_user, serve

from ..docs import example
from .support import ALICE, TOKENS, bearer, open_site, raw_post

ROUTES = [("POST", "prompt"), ("POST", "stream"), ("GET", "sessions"), ("DELETE", "sessions/s")]


async def statuses(site, headers):
    ask = functools.partial(site.http.request, json={"prompt": "hello"}, headers=headers)
    return {(await ask(method, route)).status_code for method, route in ROUTES}


def principals(site):
    scoped = site.client.scoped("http").sessions
    return [name for name in (None, "alice", "bob") if scoped.opened(principal=name)]


async def test_every_route_but_health_needs_a_token():
    token = TOKENS["alice"]
    async with open_site(headers={}) as site:
        for value in ("", "Bearer", token, f"Basic {token}", f"Bearer {token}x", b"Bearer \xff"):
            assert await statuses(site, {"Authorization": value}) == {401}
        assert (await site.post("hello")).headers["www-authenticate"] == "Bearer"
        assert site.agent.starts == 0
        assert await statuses(site, {"Authorization": f"bearer  {token}"}) == {200, 204}


async def test_strangers_share_a_scope_that_a_wrong_token_does_not_reach():
    async with open_site(headers={}, allow_unauthenticated=True) as site:
        await site.post("shared", session="s")
        assert (await site.post("recall", session="s")).json()["content"] == "shared"
        assert (await site.post("recall", session="s", headers=ALICE)).json()["content"] == ""
        assert await statuses(site, bearer("mistyped")) == {401}


async def test_a_web_page_cannot_drive_an_open_server():
    keywords = {"allow_unauthenticated": True, "allowed_hosts": ["Agents.example"]}
    async with open_site(headers={}, authenticate=None, **keywords) as site:
        for host in ("evil.example", "localhost.evil.example:80", "evil.example:127.0.0.1"):
            assert await statuses(site, {"Host": host, "Origin": f"http://{host}"}) == {403}
            assert (await site.http.get("health", headers={"Host": host})).status_code == 403
        for origin in ("https://evil.example", "null", "http://127.0.0.1:1"):
            assert await statuses(site, {"Origin": origin}) == {403}
        assert site.agent.starts == 0
        for host in ("localhost:1", "[::1]:1", "[::1]", "agents.example"):
            assert await statuses(site, {"Host": host, "Origin": f"http://{host}"}) == {200, 204}


async def test_a_hook_names_the_caller(caplog):
    async def hook(request):
        name = request.headers.get("x-user")
        if name == "banned":
            raise HTTPException(403, "not you")
        return True if name == "buggy" else name

    async with open_site(headers={}, authenticate=hook) as site:
        assert await statuses(site, {}) == {401}
        assert await statuses(site, {"X-User": "banned"}) == {403}
        assert await statuses(site, {"X-User": "buggy"}) == {500}
        assert "what authenticate returns must be a string" in caplog.text
        await site.post("hello", session="s", headers={"X-User": "bob"})
        assert principals(site) == ["bob"]


@pytest.mark.parametrize("layers", [0, 1, 2])
async def test_mounted_in_a_host_app_with_its_users_and_middleware(layers, caplog):
    class Logins(AuthenticationBackend):
        async def authenticate(self, connection):
            if connection.headers.get("authorization") == ALICE["Authorization"]:
                return AuthCredentials(), SimpleUser("alice")

    def build(client):
        names = {}
        exec(example("http-mount"), names)
        app = names["build_site"](client, Logins())
        for _ in range(layers):
            app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, go_on: go_on(request))
        return app

    async with open_site(build=build) as site:
        site.http.base_url = f"{site.url}/agent/"
        async with await site.raw(raw_post("prompt", prompt="hang").replace(b"api/acp", b"agent")):
            await site.prompted()
        await site.cancelled()
        assert await statuses(site, bearer("wrong")) == {401}
        assert (await site.post("hello", "stream", session="s")).text == "data: hello\n\n"
        assert principals(site) == ["alice"]
        assert "Traceback" not in caplog.text
        with pytest.raises(httpx.RemoteProtocolError):
            await site.post("break off", "stream")


async def test_host_user_without_the_middleware_lets_nobody_in(caplog):
    async with open_site(authenticate=host_user) as site:
        assert await statuses(site, {}) == {500}
    assert "needs Starlette's AuthenticationMiddleware" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "there is no token"),
        ("alice = hush", "not valid TOML"),
        ('alice = ""', "token of 'alice'"),
        ("alice = 12345", "token of 'alice'"),
        ('alice = "Bearer hush"', "no spaces"),
        ('a.smith = "hush"', "quotes around a name"),
        ('alice = "hush"\nbob = "hush "', "'alice' and 'bob' have the same token"),
    ],
)
def test_a_bad_tokens_file_is_explained_without_its_secrets(tmp_path, text, cause):
    (tmp_path / "tokens.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"tokens\.toml.*{cause}") as caught:
        Tokens.load(tmp_path / "tokens.toml")
    assert "hush" not in str(caught.value)


async def test_a_tokens_file_from_windows(tmp_path):
    (tmp_path / "t.toml").write_bytes("# Us\r\nalice = ' hush '\r\n".encode("utf-8-sig"))
    async with open_site(authenticate=Tokens.load(tmp_path / "t.toml")) as site:
        await site.post("hello", session="s", headers=bearer("hush"))
        assert principals(site) == ["alice"]


class Issuer:
    def __init__(self):
        self.keys = {"one": ("RS256", rsa.generate_private_key(65537, 2048))}
        self.fetches = 0
        self.up = True

    async def jwks(self, request):
        self.fetches += 1
        keys = [
            jwt.get_algorithm_by_name(algorithm).to_jwk(
                key if algorithm == "HS256" else key.public_key(), as_dict=True
            )
            | {"kid": kid}
            for kid, (algorithm, key) in self.keys.items()
        ]
        return JSONResponse({"keys": keys}, 200 if self.up else 500)

    def token(self, kid="one", signer=None, **changes):
        algorithm, key = signer or self.keys[kid]
        claims = {"iss": "us", "aud": "agent", "sub": "bob", "exp": time.time() + 600, **changes}
        claims = {name: value for name, value in claims.items() if value is not None}
        return bearer(jwt.encode(claims, key, algorithm, {"kid": kid} if kid else {}))


@asynccontextmanager
async def open_jwt_site(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    issuer = Issuer()
    async with open_service_nursery() as nursery:
        url = await nursery.start(
            serve, Starlette(routes=[Route("/", issuer.jwks)]), "127.0.0.1", 0
        )
        async with open_site(authenticate=Jwt(jwks_url=url, issuer="us", audience="agent")) as site:
            yield issuer, site


async def test_jwts(monkeypatch):
    monkeypatch.setattr("harness.http._jwks._RETRY_SECONDS", 3600)
    async with open_jwt_site(monkeypatch) as (issuer, site):
        issuer.keys["symmetric"] = ("HS256", b"k" * 32)
        await site.post("hello", session="s", headers=issuer.token(iat=time.time() + 5))
        assert principals(site) == ["bob"]
        assert await statuses(site, issuer.token(None, issuer.keys["one"])) == {200, 204}
        for headers, cause in [
            (issuer.token(exp=time.time() - 1), "expired"),
            (issuer.token(exp=None), "exp"),
            (issuer.token(nbf=time.time() + 600), "not yet valid"),
            (issuer.token(iss="them"), "issuer"),
            (issuer.token(aud="other"), "Audience"),
            (issuer.token(sub=None), "sub"),
            (issuer.token(sub=""), "sub"),
            (issuer.token(signer=Issuer().keys["one"]), "Signature"),
            (issuer.token(signer=("none", None)), "alg"),
            (issuer.token(signer=issuer.keys["symmetric"]), "alg"),
            (issuer.token("symmetric"), "no key"),
            (issuer.token("unknown", issuer.keys["one"]), "no key"),
            (bearer("garbage"), "not valid"),
        ]:
            response = await site.post("hello", headers=headers)
            assert response.status_code == 401
            assert cause in response.json()["error"]
        assert issuer.fetches == 1


async def test_the_issuers_keys_change_and_it_goes_down(monkeypatch):
    monkeypatch.setattr("harness.http._jwks._RETRY_SECONDS", 0)
    async with open_jwt_site(monkeypatch) as (issuer, site):
        old = issuer.token()
        issuer.up = False
        assert await statuses(site, old) == {503}
        issuer.up = True
        assert await statuses(site, old) == {200, 204}

        issuer.keys["two"] = ("ES256", ec.generate_private_key(ec.SECP256R1()))
        assert await statuses(site, issuer.token("two")) == {200, 204}
        del issuer.keys["one"]
        monkeypatch.setattr("harness.http._jwks._FRESH_SECONDS", 0)
        assert await statuses(site, old) == {401}

        issuer.up = False
        assert await statuses(site, issuer.token("two")) == {200, 204}
        monkeypatch.setattr("harness.http._jwks._USABLE_SECONDS", 0)
        assert await statuses(site, issuer.token("two")) == {503}


def test_keys_are_not_fetched_in_the_clear():
    with pytest.raises(ValueError, match="https"):
        Jwt(jwks_url="http://login.example/keys", issuer="us", audience="agent")
