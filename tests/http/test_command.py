import os
import signal
import socket
import sys

import httpx
import psutil
import pytest
import trio

from harness._cli import main
from harness._cli.status import quit_signals
from harness.testing import Say, Sleep

from ..docs import ROOT, example
from .support import ALICE, TOKENS, connect, events, open_served, program, scripted, serve_command

ANY_PORT = ["--bind", "127.0.0.1:0"]


def configured(folder, text):
    (folder / "harness.toml").write_text(text)
    return ["--config", str(folder / "harness.toml")]


async def test_the_manuals_curl_commands(tmp_path):
    program("curl")
    async with open_served(tmp_path, *serve_command(tmp_path), *ANY_PORT) as served:
        env = {"PATH": os.environ["PATH"], "URL": served.url, "TOKEN": TOKENS["alice"]}
        script = example("http-curl")
        done = await trio.run_process(["sh", "-ec", script], env=env, capture_stdout=True)
        answer, _, stream = done.stdout.decode().partition("}")
        assert '"content":"Summarize the README"' in answer
        assert events(stream) == ["Now in one line"]
        await served.logs(f"requestId={answer.split(chr(34))[-2]} caller='alice'")
    assert served.process.returncode == 0


async def test_the_manuals_config(tmp_path):
    config = configured(tmp_path, example("http-config").replace(":8000", ":0"))
    async with (
        open_served(tmp_path, *serve_command(tmp_path, tokens=None), *config) as served,
        connect(served.url, {}) as http,
    ):
        assert (await http.get("/api/acp/sessions")).status_code == 401


@pytest.mark.parametrize("number", quit_signals())
async def test_sigterm_lets_turns_finish_for_a_bounded_time(tmp_path, number):
    agent = scripted().on("slow", Say("a"), Sleep(1), Say("b"))
    config = configured(
        tmp_path, '[http]\npath = "/x"\ntokens = "tokens.toml"\nshutdown_grace = "4s"'
    )
    arguments = serve_command(tmp_path, agent)[:-2]
    async with (
        open_served(tmp_path, *arguments, *config, *ANY_PORT) as served,
        connect(served.url) as http,
        http.stream("POST", "/x/stream", json={"prompt": "talk on"}) as endless,
        http.stream("POST", "/x/stream", json={"prompt": "slow"}) as slow,
    ):
        children = psutil.Process(served.process.pid).children(recursive=True)
        served.process.send_signal(number)
        assert "".join(events((await slow.aread()).decode())) == "ab"
        with pytest.raises(httpx.TransportError):
            await http.get("/x/health")
        with pytest.raises(httpx.RemoteProtocolError):
            await endless.aread()
        assert await served.process.wait() == 0
    assert children
    assert not [child for child in children if child.is_running()]
    assert b"Traceback" not in served.log


async def test_ctrl_c_stops_it_at_once(tmp_path):
    arguments = [*serve_command(tmp_path, tokens=None), "--allow-unauthenticated"]
    async with (
        open_served(tmp_path, *arguments, *ANY_PORT) as served,
        connect(served.url, {}) as http,
        http.stream("POST", "/api/acp/stream", json={"prompt": "talk on"}) as endless,
    ):
        served.process.send_signal(signal.SIGINT)
        with pytest.raises(httpx.RemoteProtocolError):
            await endless.aread()
        assert await served.process.wait() == 130
    assert b"Traceback" not in served.log


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("harness._cli.serve._log_to_stderr", lambda: None)

    def run(*arguments, config="", status=2):
        command = serve_command(tmp_path)[:-2] + configured(tmp_path, config)
        assert main(["serve", *command, *arguments]) == status
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "say who may call"),
        ("max-timeout = 1", "harness.toml: http: unknown key 'max-timeout': did you mean 'max_t"),
        ('allow_unauthenticated = "false"', "http: allow_unauthenticated must be true or false"),
        ("bind = 8000", "bind must be HOST:PORT"),
        ('tokens = "missing.toml"', "missing.toml cannot be read"),
        ('tokens = "tokens.toml"\njwt = {}', "keep one"),
        ('jwt = {issuer = "us"}', "jwks_url, issuer, audience"),
    ],
)
def test_it_refuses_to_start(refusal, config, cause):
    assert cause in refusal(config=f"[http]\n{config}")


def test_the_agent_is_not_handed_everyones_tokens(refusal, tmp_path):
    complaint = refusal("--tokens", str(tmp_path / "tokens.toml"), "--workspace", str(tmp_path))
    assert "is in the workspace" in complaint


def test_a_port_in_use(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        bind = f"127.0.0.1:{taken.getsockname()[1]}"
        complaint = refusal("--allow-unauthenticated", "--bind", bind, status=1)
    assert f"cannot listen on {bind}" in complaint


async def test_schemathesis_finds_no_fault(tmp_path):
    config = configured(tmp_path, "[http]\nallow_request_overrides = true")
    # It tries the shortest timeouts too, and a turn that times out is rightly a 502.
    statuses = 'checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "502"]'
    (tmp_path / "schemathesis.toml").write_text(statuses)
    async with open_served(tmp_path, *serve_command(tmp_path), *config, *ANY_PORT) as served:
        command = [
            *(sys.executable, "-m", "schemathesis.cli", "run", ROOT / "docs/openapi.yaml"),
            *("--url", served.url, "--header", f"Authorization: {ALICE['Authorization']}"),
            *("--generation-deterministic", "--max-examples", "30", "--no-color"),
            *("--suppress-health-check", "all", "--checks", "all"),
            # No schema can say which models the agent offers.
            *("--exclude-checks", "positive_data_acceptance"),
        ]
        env = os.environ | {"NO_PROXY": "*"}
        done = await trio.run_process(
            command, cwd=tmp_path, env=env, capture_stdout=True, check=False
        )
    assert done.returncode == 0, done.stdout.decode()
    assert served.log.count(b"' 502") == served.log.count(b"TurnTimeout")
    for answer in (b"/prompt' 200", b"/stream' 200", b"/prompt' 400", b"' 204", b"' 401"):
        assert answer in served.log
