"""What an agent says back to us shows no credential."""

import pytest

import harness
from harness import open_client
from harness.testing import Exit, Fail, ScriptedAgent, Write

from ..helpers import events_of, say


async def test_secrets_are_masked_in_what_the_agent_says_back(autojump_clock):
    server = harness.HttpServer(
        "m", "http://localhost/?k=in-a-url", {"Authorization": "Bearer t0ken"}
    )
    said = "sk-secret in-a-url t0ken"
    agent = ScriptedAgent(Write(f"{said}\n".encode()), Fail(said, data={"said": [said]}))
    async with open_client(agent, env={"MY_KEY": "sk-secret"}, mcp_servers=[server]) as client:
        [end] = await events_of(client.prompt("go"))
        shown = repr((end, end.cause.data, client.notices(), client.settings))
    assert shown.count("*** *** ***") == 3
    assert not [secret for secret in said.split() if secret in shown]


@pytest.mark.parametrize(
    ("keywords", "echoed", "secret"),
    [
        ({"url": "http://127.0.0.1/m?key=Zm9v%2BYmFy%3D"}, "url", "Zm9v%2BYmFy"),
        ({"url": "http://127.0.0.1/m?key=Zm9vYg+YmFyYg"}, "url", "Zm9vYg+YmFyYg"),
        ({"headers": {"Cookie": "sid=s3cr3tvalue; theme=dark"}}, "cookie", "s3cr3tvalue"),
    ],
)
async def test_a_credential_is_masked_as_it_was_given(autojump_clock, keywords, echoed, secret):
    server = harness.HttpServer(**{"name": "m", "url": "http://127.0.0.1/m", **keywords})
    text = server.url if echoed == "url" else server.headers["Cookie"]
    async with open_client(ScriptedAgent(Fail(f"refused: {text}")), mcp_servers=[server]) as client:
        with pytest.raises(harness.AgentError) as caught:
            await say(client, "go")
    assert secret not in str(caught.value)


TOKEN = "".join(f"{number:04x}" for number in range(4096, 4096 + 225))  # A JWT's length.


def pieces_of_the_token(text):
    return [at for at in range(0, len(TOKEN), 20) if TOKEN[at : at + 20] in text]


async def test_the_cut_of_stderr_leaves_no_part_of_a_secret(tmp_path):
    line = f"retrying with Authorization: Bearer {TOKEN}\n".encode()
    agent = ScriptedAgent(Write(line, repeat=40, stderr=True), Exit(1))
    async with open_client(agent.command(tmp_path), env={"API_TOKEN": TOKEN}) as client:
        with pytest.raises(harness.ConnectionLost) as caught:
            await say(client, "go")
    assert not pieces_of_the_token(caught.value.stderr)


async def test_the_cut_of_a_notice_leaves_no_part_of_a_secret(autojump_clock):
    agent = ScriptedAgent(Write(f"token={TOKEN} ".encode() * 12 + b"\n"))
    async with open_client(agent, env={"API_TOKEN": TOKEN}) as client:
        await say(client, "go")
        assert not pieces_of_the_token(client.notices()[0].text)
