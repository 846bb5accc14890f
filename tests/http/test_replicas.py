"""Two replicas behind nginx, configured as the manual says."""

import socket
from contextlib import AsyncExitStack

import httpx
import pytest
import trio

from ..docs import example
from .support import (
    PATIENCE,
    bearer,
    connect,
    open_served,
    program,
    raw_post,
    read_until,
    running,
    serve_command,
    until,
)

USERS = {f"user{number}": f"secret-{number}" for number in range(24)}


def nginx_command(folder, first, second):
    site = example("http-nginx").replace("127.0.0.1:8080", f"unix:{folder}/n")
    site = site.replace("127.0.0.1:8001", first).replace("127.0.0.1:8002", second)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {paths} {site} }}"
    )
    return [program("nginx"), "-p", folder, "-e", folder / "errors", "-c", folder / "nginx.conf"]


def is_listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


async def test_two_replicas_behind_nginx(tmp_path, tmp_path_factory):
    async def start(name, bind="127.0.0.1:0"):
        folder = tmp_path / name
        arguments = [*serve_command(folder, tokens=USERS), "--state-dir", str(folder / "state")]
        return await stack.enter_async_context(open_served(folder, *arguments, "--bind", bind))

    async def post(user, prompt, route="prompt"):
        body = {"prompt": prompt, "session": "s"}
        return await http.post(route, json=body, headers=bearer(USERS[user]))

    async def users_of(replica):
        async with connect(f"{replica.url}/api/acp/") as direct:
            ask = direct.get
            return {u for u in USERS if (await ask("sessions", headers=bearer(USERS[u]))).json()}

    async with AsyncExitStack() as stack:
        one, two = await start("one"), await start("two")
        binds = [replica.url.removeprefix("http://") for replica in (one, two)]
        folder = tmp_path_factory.mktemp("n")  # A socket's path must be short.
        await stack.enter_async_context(running(nginx_command(folder, *binds)))
        await until(lambda: is_listening(folder / "n"))
        transport = httpx.AsyncHTTPTransport(uds=str(folder / "n"), verify=False)
        http = httpx.AsyncClient(
            base_url="http://n/api/acp/", transport=transport, timeout=PATIENCE
        )
        await stack.enter_async_context(http)

        # Conversations stay on their replica.
        for user in USERS:
            await post(user, f"I am {user}")
        for user in USERS:
            assert (await post(user, "recall")).json()["content"] == f"I am {user}"
        on_one, on_two = await users_of(one), await users_of(two)
        assert on_one
        assert on_two == USERS.keys() - on_one != set()
        user, other = min(on_one), min(on_two)

        # The text of an endless turn gets through, and hanging up frees its session.
        async with await trio.open_unix_socket(folder / "n") as stream:
            await stream.send_all(
                raw_post("stream", token=USERS[other], prompt="talk on", session="s")
            )
            await read_until(stream, b"data: first\n\n")
            assert (await post(other, "next")).status_code == 409
        await two.logs("'/api/acp/stream' 200 hung up")
        with trio.fail_after(PATIENCE):
            while (response := await post(other, "next")).status_code == 409:  # noqa: ASYNC110
                await trio.sleep(0.01)
        assert response.status_code == 200

        with pytest.raises(httpx.RemoteProtocolError):
            await post(other, "break off", "stream")

        # A replica's callers are refused while it is down, and then go on where they were.
        one.process.terminate()
        await one.process.wait()
        for _ in range(3):
            assert (await post(user, "anyone?")).status_code == 502
        assert (await post(other, "still here")).status_code == 200
        await start("one", binds[0])
        assert (await post(user, "recall")).json()["content"] == f"I am {user} | recall"
