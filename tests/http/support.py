"""Endpoints on real sockets: in this process, and as the command."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from typing import NamedTuple

import httpx
import pytest
import trio

import harness
from harness._util.groups import open_service_nursery
from harness.http import Tokens, create_app, serve
from harness.testing import Echo, Fail, Recall, Say, ScriptedAgent, Sleep

TOKENS = {name: f"secret-of-{name}" for name in ("alice", "bob")}
PATIENCE = 60


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


ALICE, BOB = map(bearer, TOKENS.values())


def scripted(**keywords):
    return (
        ScriptedAgent(Echo(), **keywords)
        .on("recall", Recall())
        .on("hang", Sleep())
        .on("talk on", Say("first"), Sleep())
        .on("fail", Fail("private words"))
        .on("break off", Say("partial words"), Fail("private words"))
    )


def connect(url, headers=ALICE):
    return httpx.AsyncClient(
        base_url=url, headers=headers, timeout=PATIENCE, verify=False, trust_env=False
    )


class Site(NamedTuple):
    http: httpx.AsyncClient
    client: harness.Client
    agent: ScriptedAgent
    url: str

    async def post(self, prompt, route="prompt", headers=None, **body):
        return await self.http.post(route, json={"prompt": prompt, **body}, headers=headers)

    async def prompted(self, count=1):
        await until(lambda: len(self.agent.params("session/prompt")) >= count)

    async def cancelled(self):
        await until(lambda: self.agent.params("session/cancel"))

    async def raw(self, request):
        stream = await trio.open_tcp_stream("127.0.0.1", self.http.base_url.port)
        await stream.send_all(request)
        return stream


@asynccontextmanager
async def open_site(agent=None, *, settings=None, build=None, headers=ALICE, **keywords):
    agent = agent or scripted()
    keywords.setdefault("authenticate", Tokens(TOKENS))
    async with (
        harness.open_client(agent, **settings or {}) as client,
        open_service_nursery() as nursery,
    ):
        app = build(client) if build else create_app(client, **keywords)
        url = await nursery.start(serve, app, "127.0.0.1", 0)
        async with connect(f"{url}/api/acp/", headers) as http:
            yield Site(http, client, agent, url)


def raw_post(route, *, length=None, token=TOKENS["alice"], **keys):
    """For a caller who leaves early, which httpx cannot do without abandoning generators."""
    body = json.dumps(keys) if keys else ""
    return (
        f"POST /api/acp/{route} HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {token}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {length or len(body)}\r\n\r\n{body}"
    ).encode()


async def read_until(stream, wanted):
    data = b""
    with trio.fail_after(PATIENCE):
        while wanted not in data:
            more = await stream.receive_some()
            assert more, data
            data += more


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


def events(stream):
    """The data of each event, by the HTML standard's rules for parsing an event stream."""
    found, data = [], ""
    for line in re.split(r"\r\n|\r|\n", stream)[:-1]:
        field, _, value = line.partition(":")
        assert field in ("", "data")
        if field:
            data += value.removeprefix(" ") + "\n"
        elif not line and data:
            found.append(data[:-1])
            data = ""
    return found


def program(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"no {name}")


async def curl(*arguments):
    command = [program("curl"), "-q", "-sS", "--noproxy", "*", "-m", str(PATIENCE), *arguments]
    return await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)


def serve_command(folder, agent=None, tokens=TOKENS):
    """The arguments that serve a scripted agent, with everything in `folder`."""
    (folder / "work").mkdir(parents=True, exist_ok=True)
    argv = (agent or scripted()).command(folder / "agent")
    arguments = ["--command", shlex.join(argv), "--workspace", str(folder / "work")]
    if tokens:
        lines = [f'{name} = "{token}"\n' for name, token in tokens.items()]
        (folder / "tokens.toml").write_text("".join(lines))
        arguments += ["--tokens", str(folder / "tokens.toml")]
    return arguments


class Served(NamedTuple):
    process: trio.Process
    url: str
    log: bytearray

    async def logs(self, text):
        await until(lambda: text.encode() in self.log)


@asynccontextmanager
async def running(command, **keywords):
    process = await trio.lowlevel.open_process(command, stdin=subprocess.DEVNULL, **keywords)
    try:
        yield process
    finally:
        process.terminate()
        with trio.move_on_after(PATIENCE, shield=True):
            await process.wait()
        process.kill()
        if process.stderr:
            process.stderr.close()


@asynccontextmanager
async def open_served(folder, *arguments):
    command = [sys.executable, "-m", "harness._cli", "serve", *arguments]
    env = os.environ | {"XDG_CONFIG_HOME": str(folder), "NO_PROXY": "*"}
    log = bytearray()

    async def read_log():
        async for data in process.stderr:
            log.extend(data)

    async with (
        running(command, env=env, stderr=subprocess.PIPE) as process,
        open_service_nursery() as nursery,
    ):
        nursery.start_soon(read_log)
        serving = re.compile(rb"serving \S+ on (\S+)\n")
        await until(lambda: serving.search(log) or process.returncode is not None)
        found = serving.search(log)
        assert found, log.decode()
        yield Served(process, found[1].decode(), log)
