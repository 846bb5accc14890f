"""What it takes to hold Codex to a policy, and to keep its user's own set-up working."""

import json
import os
import sys
import tempfile

import attrs
import pytest
import trio

import harness
from harness import Policy, Rule
from harness.testing import Reply, ToolUse
from harness.testing._contract.rig import SESSION, until

from ..conftest import need
from ..installs import AGENTS
from .backends import backend, holders  # noqa: F401
from .subjects import put
from .subjects_codex_gemini import CODEX, chatgpt_login, log_in_to_codex

pytestmark = pytest.mark.agents
everywhere = pytest.mark.usefixtures("backend")
confined = pytest.mark.parametrize("backend", ["bubblewrap", "landlock"], indirect=True)
shell = CODEX["shell"]


@pytest.fixture
def install():
    return need(AGENTS["codex"])


async def result(rig, client, tool):
    await rig.use(client, tool)
    return rig.last.tool_results[-1]


@everywhere
async def test_only_what_the_policy_allows_is_read(rig):
    for name, text in {"a": "plain", ".env": "hidden", "notes": "hidden"}.items():
        put(rig.workspace / name, f"{text}-text")
    put(rig.outside / "secret", "hidden-text")
    async with rig.open(permissions=Policy(deny=[Rule(path="notes")])) as client:
        assert "plain-text" in await result(rig, client, shell("nl -ba a | sed -n '1,5p'"))
        for line in ("cat .env", "cat notes", "grep -r text .", f"cat {rig.outside}/secret"):
            for tool in (shell(line), CODEX["escalate"](line)):
                assert (await rig.use(client, tool)).refused, line
        elsewhere = ToolUse("exec_command", {"cmd": "cat secret", "workdir": str(rig.outside)})
        assert (await rig.use(client, elsewhere)).refused
        assert "view_image" not in rig.last.tools
    assert not rig.saw("hidden-text")


@everywhere
async def test_allowed_commands_run_and_others_do_not(rig, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    put(rig.workspace / "test_a.py", "def test(tmp_path): (tmp_path / 'f').write_text('x')\n")
    rules = 'prefix_rule(pattern=["touch"], decision="allow")\nprefix_rule(["mkfifo"])\n'
    strict = 'prefix_rule(pattern=["ls"], decision="forbidden", justification="Not-here")\n'
    put(rig.home / ".codex/rules/default.rules", f"\ufeff{rules}{strict}")
    async with rig.open(permissions=Policy("edit", allow=[Rule(command="pytest")])) as client:
        line = f"""cd {rig.workspace} && pytest -q -k 'test or "x"'x 2>&1 || pytest -q | tail -5"""
        assert "1 passed" in await result(rig, client, shell(line))
        for line in ("touch a", "mkfifo a", "pytest --version; touch a"):
            response = await rig.use(client, shell(line))
            assert [each.command for each in response.refused] == [line]
        assert "Not-here" in await result(rig, client, shell("ls"))
        await rig.use(client, rig.subject.write(rig.workspace / "new/folder/b", "x"))
    assert not (rig.workspace / "a").exists()
    assert (rig.workspace / "new/folder/b").exists()


async def test_a_refusal_does_not_end_the_turn(rig):
    tools = [rig.subject.write(rig.workspace / "a", "x"), shell("touch a")] * 4
    async with rig.open() as client:
        prompt = rig.script(*(Reply(tool=tool) for tool in tools), Reply("Done."))
        response = await rig.say(client, prompt)
    assert (response.content, response.completion.reason) == ("Done.", "end_turn")
    assert len(response.refused) == len(tools)


@pytest.mark.parametrize("backend", ["bubblewrap", "none"], indirect=True)
async def test_its_own_sandbox_keeps_programs_from_its_folder(rig, backend):  # noqa: F811
    put(rig.home / ".codex/auth.json", {"OPENAI_API_KEY": "own-key"})
    put(rig.outside / "secret", "outside-text")
    async with rig.open(permissions=Policy(allow=[Rule(command="sh")])) as client:
        await client.prompt("Of another conversation.").call()
        put(
            rig.workspace / "look.sh",
            f"grep -rah -e own-key -e 'Of another' {rig.home}/.codex; cat {rig.outside}/secret\n"
            f"echo 'x = 1' >> {rig.home}/.codex/AGENTS.md; echo it-$((1 + 1)); ls -a . $TMPDIR",
        )
        seen = await result(rig, client, shell("sh look.sh"))
    assert "it-2" in seen
    assert ".agents" not in seen.split()  # No mount points, which commands would race for.
    assert not any(text in seen for text in ("own-key", "Of another", "outside-text"))
    assert not (rig.home / ".codex/AGENTS.md").exists()


@confined
async def test_a_principal_has_the_users_config_and_cannot_change_it(rig, backend):  # noqa: F811
    put(rig.outside / "AGENTS.md", "Own-instruction")
    (rig.home / ".codex/AGENTS.md").symlink_to(rig.outside / "AGENTS.md")
    put(
        rig.home / ".codex/skills/tidy/SKILL.md",
        "---\nname: tidy\ndescription: Tidies\n---\nOwn-skill",
    )
    line = "cd $CODEX_HOME; cat skills/tidy/SKILL.md; echo x >> AGENTS.md; mkdir skills/new"
    async with rig.open(permissions="allow-all") as client:
        await client.prompt(rig.script(Reply(tool=shell(line)))).principal("ann").call()
    assert all(map(rig.saw, ["Own-instruction", "- tidy", "Own-skill"]))
    assert (rig.outside / "AGENTS.md").read_text() == "Own-instruction"
    assert os.listdir(rig.home / ".codex/skills") == ["tidy"]


@everywhere
async def test_the_users_instructions_and_skills_work(rig):
    put(rig.home / ".codex/AGENTS.md", "Own-instruction")
    put(rig.outside / "tidy/SKILL.md", "---\nname: tidy\ndescription: Tidies\n---\nOwn-skill")
    put(rig.outside / "secret", "outside-text")
    (skills := rig.home / ".codex/skills").mkdir()
    (skills / "tidy").symlink_to(rig.outside / "tidy")
    async with rig.open() as client:
        assert "Own-skill" in await result(rig, client, shell(f"cat {skills}/tidy/SKILL.md"))
        for line in (f"cat {skills}/tidy/../secret", f"cat {skills}/tidy/SKILL.md; touch a"):
            assert (await rig.use(client, shell(line))).refused
    assert rig.saw("Own-instruction")
    assert rig.saw("- tidy")


@everywhere
@pytest.mark.parametrize("principal", [None, "ann"])
async def test_a_refreshed_token_reaches_the_users_login(rig, principal, backend):  # noqa: F811
    keywords = log_in_to_codex(rig.home, rig.model) | {"state_dir": rig.outside}
    if principal:
        keywords |= {"permissions": "allow-all", "sandbox": backend != "none"}
    login = rig.home / ".codex/auth.json"
    put(login, chatgpt_login("expired", refreshed="2020-01-01T00:00:00Z"))
    body = json.dumps({"access_token": rig.model.api_key, "refresh_token": "fresh-token"})

    async def issue(stream):
        await stream.receive_some()
        head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        await stream.send_all((head + body).encode())
        async for _ in stream:
            pass

    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    env = rig.settings["env"] | {"CODEX_REFRESH_TOKEN_URL_OVERRIDE": url}
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.serve_listeners, issue, [listener])
        async with rig.open(**keywords, env=env, model=None) as client:
            await client.prompt("Hello.").principal(principal).call()
            await until(lambda: "fresh-token" in login.read_text())
        nursery.cancel_scope.cancel()
    assert not login.is_symlink()
    assert not [*rig.outside.rglob("auth.json")]


@confined
async def test_a_principal_follows_the_users_login(rig, backend):  # noqa: F811
    keywords = log_in_to_codex(rig.home, rig.model) | {"state_dir": rig.outside, "model": None}
    async with rig.open(**keywords, permissions="run") as client:
        prompt = client.prompt(
            rig.script(Reply(tool=shell("cat $CODEX_HOME/auth.json; echo $((6 * 7))")))
        )
        await prompt.principal("ann").call()
        assert "42" in rig.last.tool_results[-1]
        assert rig.saw("fake-refresh-token") == (backend == "landlock")
        [copy] = rig.outside.rglob("auth.json")
        put(rig.home / ".codex/auth.json", chatgpt_login("another"))
        await until(lambda: "another" in copy.read_text())
        (rig.home / ".codex/auth.json").unlink()
        await until(lambda: not copy.exists())


async def test_a_conversation_moves_between_the_users_folder_and_ours(rig):
    for turn, permissions in enumerate(["allow-all", "run", "read-only", "allow-all"]):
        async with rig.open(permissions=permissions, state_dir=rig.outside) as client:
            await rig.say(client, f"Turn-{turn}")
        assert all(f"Turn-{earlier}" in rig.last.text for earlier in range(turn))
    assert len(list((rig.home / ".codex/sessions").rglob("*.jsonl"))) == 1


async def test_nothing_that_runs_unasked_is_offered_to_a_real_model(rig):
    keywords = log_in_to_codex(rig.home, rig.model)
    features = dict.fromkeys(["apps", "goals", "image_generation", "multi_agent_v2"], True)
    wanted = {"agents": {"enabled": True}, "features": features}
    listing = ToolUse("functions.exec", "text(JSON.stringify(ALL_TOOLS.map(tool => tool.name)))")
    async with rig.open(**keywords, model="gpt-6.3-astra", agent_config=wanted) as client:
        names = json.loads((await result(rig, client, listing)).splitlines()[-1])
        script = ToolUse("functions.exec", 'await tools.exec_command({cmd: "touch a"})')
        assert (await rig.use(client, script)).refused
    assert not any("agent" in name for name in rig.last.tools)
    assert set(names) == {
        *("apply_patch", "exec_command", "write_stdin", "update_plan", "view_image"),
        *("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"),
        *("clock__curr_time", "message_user__request_user_input"),
    }


@pytest.mark.parametrize("permissions", ["run", "allow-all"])
async def test_no_secret_is_on_disk_and_the_store_is_private(rig, permissions, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(rig.outside))
    (rig.home / ".codex").chmod(0o755)
    rig.model.api_key = secret = "secret-0123456789"
    provider = harness.Provider(base_url=rig.model.base_url, api_key=secret, headers={"X": secret})
    server = attrs.evolve(rig.server("db"), env={"TOKEN": secret})
    async with rig.open(permissions=permissions, provider=provider, mcp_servers=[server]) as client:
        assert "LANG=" in await result(rig, client, shell("env"))
        assert not holders(rig.home.parent, secret)
    assert (rig.home / ".codex").stat().st_mode & 0o077 == 0


async def test_allow_rules_are_refused_where_they_cannot_be_overridden(rig):
    rule = 'prefix_rule(pattern=["touch"])\n'
    put(rig.workspace / ".codex/rules/a.rules", rule)
    async with rig.open(trust_workspace=True) as client:
        with pytest.raises(harness.AgentUnavailable, match=r"a\.rules.*touch.*allow-all"):
            await rig.say(client, "Hello.")
    put(rig.home / ".codex/rules/b.rules", rule)
    with (rig.home / ".codex/config.toml").open("a") as config:
        config.write('cli_auth_credentials_store = "keyring"\n')
    async with rig.open() as client:
        with pytest.raises(harness.AgentUnavailable, match=r"b\.rules.*credentials_store"):
            await rig.say(client, "Hello.")


async def test_it_starts_behind_a_version_managers_shim(rig):
    put(shim := rig.outside / "codex-acp", f'#!/bin/sh\nexec {rig.settings["executable"]} "$@"')
    shim.chmod(0o700)
    async with rig.open(executable=shim, sandbox=False) as client:
        assert (await rig.use(client, shell("touch a"))).refused
        assert (await client.open_session(SESSION)).configuration.applied("mode") == "read-only"


async def test_the_model_is_told_why(rig):
    async def decide(request):
        return harness.Deny(f"No {request.kind} on a Friday.")

    tools = [shell("touch a"), rig.subject.write(rig.workspace / "a", "x")]
    async with rig.open(permissions=decide) as client:
        events = await rig.events(client, *(Reply(tool=tool) for tool in tools), Reply("Done."))
        assert "No execute on a Friday" in rig.model.requests[1].text
        assert "No edit on a Friday" in rig.model.requests[2].text
        assert [each.text for each in events if isinstance(each, harness.Text)] == ["Done."]
    assert len(rig.model.requests) == 3
