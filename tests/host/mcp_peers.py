"""The other ends of MCP: a client in an agent's place, and a server that wants OAuth."""

import secrets
import socket
import time
from contextlib import asynccontextmanager
from functools import partial

import httpx2
import hypercorn.trio
import mcp
import trio
from hypercorn.config import Config
from mcp.server.auth import provider
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken

from harness._util.groups import open_service_nursery


def routes(agent, name="app"):
    """The URL that a ScriptedAgent was given for a server, for each session that it opened."""
    return [
        server["url"]
        for message in agent.received
        for server in message.get("params", {}).get("mcpServers", ())
        if server["name"] == name
    ]


async def call(url, tool, mode="legacy", /, **arguments):
    """The text of a tool's result, after "error: " if it is one."""
    async with mcp.Client(url, mode=mode) as client:
        result = await client.call_tool(tool, arguments)
    return "error: " * result.is_error + "".join(block.text for block in result.content)


async def post(url, **keywords):
    async with httpx2.AsyncClient(trust_env=False, timeout=None) as client:
        return await client.post(url, **keywords)


@asynccontextmanager
async def serving(make_app):
    """Serve `make_app(origin)` on loopback, and yield that origin."""
    listening = socket.create_server(("127.0.0.1", 0))
    origin = f"http://127.0.0.1:{listening.getsockname()[1]}"
    config, stop, stopped = Config(), trio.Event(), trio.Event()
    config.bind, config.errorlog = [f"fd://{listening.detach()}"], None
    config.keep_alive_timeout = config.graceful_timeout = 60

    async def serve(task_status):
        run = partial(hypercorn.trio.serve, shutdown_trigger=stop.wait, task_status=task_status)
        await run(make_app(origin), config)
        stopped.set()

    async with open_service_nursery() as nursery:
        await nursery.start(serve)
        yield origin
        stop.set()
        await stopped.wait()


class Tracker:
    """An MCP server and its authorization server, both the `mcp` package's.

    Attributes:
        calls: The user and the access token of each call of its tool, `whoami`.
        issued: Every access token and refresh token, with its user.
    """

    def __init__(self, *, streams=True):
        self._streams = streams
        self.calls = []
        self.issued = {}
        self._clients, self._codes, self._access, self._refresh = {}, {}, {}, {}
        self._at_the_browser = None

    @asynccontextmanager
    async def serving(self):
        async with serving(self._app) as origin:
            self.url = f"{origin}/mcp"
            yield self

    async def sign_in(self, oauth, user):
        """Take a user through the authorization code flow, as their browser would."""
        request = await oauth.auth(self.url, user_id=user).start_authorization(session_id="tab")
        self._at_the_browser = user
        async with httpx2.AsyncClient(trust_env=False) as browser:
            callback = (await browser.get(request.url)).headers["location"]
        await oauth.finish_authorization(callback, user_id=user, session_id="tab")

    def expire(self, user):
        for token in self._access.values():
            if token.subject == user:
                token.expires_at = 1

    def _app(self, origin):
        auth = AuthSettings(
            issuer_url=origin,
            resource_server_url=f"{origin}/mcp",
            client_registration_options=ClientRegistrationOptions(enabled=True),
            validate_token_resource=True,
        )
        server = MCPServer("tracker", auth=auth, auth_server_provider=self, log_level=None)

        @server.tool(structured_output=False)
        async def whoami() -> str:
            """Say who is signed in."""
            token = get_access_token()
            self.calls.append((token.subject, token.token))
            return f"signed in as {token.subject}"

        return server.streamable_http_app(json_response=not self._streams)

    # The authorization server's storage.

    async def get_client(self, client_id):
        return self._clients.get(client_id)

    async def register_client(self, client_info):
        self._clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code = secrets.token_hex()
        self._codes[code] = provider.AuthorizationCode(
            **params.model_dump(exclude={"state", "scopes"}),
            code=code,
            scopes=[],
            expires_at=time.time() + 600,
            client_id=client.client_id,
            subject=self._at_the_browser,
        )
        back = str(params.redirect_uri)
        return provider.construct_redirect_uri(back, code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self._codes.pop(authorization_code, None)

    async def load_refresh_token(self, client, refresh_token):
        return self._refresh.pop(refresh_token, None)

    async def load_access_token(self, token):
        return self._access.get(token)

    async def exchange_authorization_code(self, client, grant):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        shared = grant.model_dump(include={"client_id", "scopes", "resource", "subject"})
        self._access[access] = provider.AccessToken(token=access, **shared)
        self._refresh[refresh] = provider.RefreshToken(token=refresh, **shared)
        self.issued |= dict.fromkeys([access, refresh], grant.subject)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        return await self.exchange_authorization_code(client, refresh_token)
