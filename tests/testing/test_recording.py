import json
import os
from functools import partial

import hypothesis
import pytest
import trio
import trio.testing
from hypothesis import strategies as st

import harness
from harness import Completed, Failed, Text, blocking
from harness.testing import (
    Ask,
    Call,
    Echo,
    Exit,
    Recall,
    Reply,
    Say,
    SayOptions,
    ScriptedAgent,
    Sleep,
    Think,
    Tool,
    ToolUse,
    Write,
    record,
    replay,
    strategies,
)
from harness.testing._masking import Mask


@pytest.fixture
def tape(tmp_path):
    return tmp_path / "tapes" / "one.jsonl"


async def events(prompt):
    """With errors in a form that compares."""
    async with prompt.stream() as turn:
        return [(type(e.cause), str(e.cause)) if type(e) is Failed else e async for e in turn]


async def run(agent, *texts, **settings):
    async with harness.open_client(agent, **settings) as client:
        return [await events(client.prompt(text).session("a")) for text in texts]


async def recorded(tape, agent, *texts, **settings):
    with record(agent, tape) as recorder:
        return await run(recorder, *texts, **settings)


async def allow(request):
    return True


async def test_a_conversation_replays(tape, autojump_clock):
    agent = ScriptedAgent().on("recall", Recall()).on("options", SayOptions())
    agent.on("work", Think("hm"), Tool("ls"), Ask("rm", allowed=[Say("\ud83d"), Say("\ude00")]))
    script = ["one", "work", "options", "recall", "recall"]
    first = await recorded(tape, agent, *script, model="large", permissions=allow)
    assert Text("😀") in first[1]
    assert await run(replay(tape), *script, model="large", permissions=allow) == first
    assert agent.starts == 1


async def test_a_child_that_dies_replays_with_its_status_and_stderr(tape, tmp_path):
    agent = ScriptedAgent(Write(b"Welcome\n"), Recall())
    agent.on("die", Say("bye"), Write(b"oops", stderr=True), Exit(3))
    first = await recorded(tape, agent.command(tmp_path), "one", "die", "two")
    async with harness.open_client(replay(tape)) as client:
        turn = client.prompt().session("a")
        assert await events(turn.user("one")) == first[0]
        with pytest.raises(harness.ConnectionLost) as raised:
            await turn.user("die").call()
        assert (await turn.user("two").call()).content == "one | die"
        assert [notice.text for notice in client.notices()] == ["Welcome"]
    error = raised.value
    assert (error.exit_status, error.stderr, error.partial) == (3, "oops", "bye")


@hypothesis.given(strategies.agents())
def test_any_agent_replays(tmp_path_factory, agent):
    tape = tmp_path_factory.getbasetemp() / "any.jsonl"

    async def main():
        # Off the script's own times, where the order of two events is chance.
        settings = {"timeout": 30.4, "cancel_grace": 4.7}
        first = await recorded(tape, agent, "one", **settings)
        assert await run(replay(tape, paced=True), "one", **settings) == first

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def test_pauses_are_kept_only_when_asked_for(tape, autojump_clock):
    await recorded(tape, ScriptedAgent(Say("a"), Sleep(100), Say("b")), "go")
    start = trio.current_time()
    assert await run(replay(tape), "go") == [[Text("a"), Text("b"), Completed("end_turn")]]
    assert trio.current_time() == start
    [[text, (error, _)]] = await run(replay(tape, paced=True), "go", timeout=50)
    assert (text, error, trio.current_time()) == (Text("a"), harness.TurnTimeout, start + 50)


async def test_a_recorded_timeout_replays_and_the_session_goes_on(tape, autojump_clock):
    agent = ScriptedAgent(Recall()).on("hang", Say("so far"), Sleep())
    first = await recorded(tape, agent, "hang", "next", timeout=600)
    assert first[0][-1][0] is harness.TurnTimeout
    assert await run(replay(tape), "hang", "next", timeout=600) == first


async def test_sessions_may_run_in_another_order_and_on_other_processes(tape, autojump_clock):
    async def talk(client, name, answers):
        await client.prompt(name).session(name).call()
        answers[name] = (await client.prompt("recall").session(name).call()).content

    async def talk_at_once(agent, names, **settings):
        answers = {}
        async with harness.open_client(agent, **settings) as client, trio.open_nursery() as nursery:
            for name in names:
                nursery.start_soon(talk, client, name, answers)
        assert answers == {name: name for name in names}

    with record(ScriptedAgent().on("recall", Sleep(1), Recall()), tape) as agent:
        await talk_at_once(agent, "abcdef", pool=harness.Pool(sessions_per_process=2))
    await talk_at_once(replay(tape), "fedcba")
    await talk_at_once(replay(tape), "db", pool=harness.Pool(sessions_per_process=1))


async def test_stored_conversations_replay(tape, autojump_clock):
    async def use(agent):
        async with harness.open_client(agent) as client:
            await client.prompt("one").session("a").call()
            await client.sessions.fork("a", "b")
            answer = await client.prompt("recall").session("b").call()
            await client.sessions.close("a")
            stored = await client.sessions.list()
            return answer.content, stored, await client.sessions.load("c", stored[0].id)

    with record(ScriptedAgent().on("recall", Recall()), tape) as agent:
        first = await use(agent)
    assert await use(replay(tape)) == first


async def test_a_prompt_that_differs_fails_with_the_difference(tape, autojump_clock):
    await recorded(tape, ScriptedAgent(), "Review\nthe old code\nplease", "More")
    script = ["Review\nthe new code\nplease", "More", "Review\nthe old code\nplease"]
    [(kind, changed)], [(_, early)], right = await run(replay(tape), *script)
    assert kind is harness.AgentError
    assert changed.endswith(" Review\n-the old code\n+the new code\n please")
    assert "only after other prompts" in early
    assert right[-1] == Completed("end_turn")


async def test_each_prompt_is_answered_once(tape, autojump_clock):
    await recorded(tape, ScriptedAgent(), "one")
    async with harness.open_client(replay(tape)) as client:
        await client.prompt("one").session("a").call()
        with pytest.raises(harness.AgentError, match="used up"):
            await client.prompt("one").call()
        with pytest.raises(harness.AgentError, match="none at this point:\ntwo"):
            await client.prompt("two").session("a").call()


async def test_another_answer_to_a_permission_request_fails(tape, autojump_clock):
    await recorded(tape, ScriptedAgent(Ask("rm", allowed=[Say("gone")])), "go", permissions=allow)
    [[_, (_, message)]] = await run(replay(tape), "go")
    assert message.index("allow_once") < message.index("reject_once")


async def test_a_replay_writes_no_file_and_runs_no_command(tape, tmp_path):
    class WithTools(ScriptedAgent):
        def client_capabilities(self, settings):
            return {"fs": {"writeTextFile": True}, "terminal": True}

    made = tmp_path / "made"
    agent = WithTools(Call("fs/write_text_file", {"path": str(made), "content": "x"}))
    settings = {"workspace": tmp_path, "permissions": "allow-all"}
    first = await recorded(tape, agent, "go", **settings)
    made.unlink()
    assert await run(replay(tape, agent=agent), "go", **settings) == first
    assert not made.exists()


async def test_secrets_and_paths_are_masked_even_across_chunks(tape, tmp_path, autojump_clock):
    here, there = tmp_path / "my project", tmp_path / 'an "other"'
    for folder in (here, there):
        folder.mkdir()
        (folder / "a.txt").write_text("<harness:workspace>")
    text = f"sk-api-key in {here}/a.txt and {os.path.expanduser('~')}/b, my-own <harness:home>"
    agent = ScriptedAgent(
        *map(Say, text), Tool(str(here)[1:], input={"sk-api-key": str(here)}), Echo()
    )
    status = b'{"method": "auth/status_update", "params": {"account": "me@example.org"}}\n'
    agent.before("initialize", Write(status))
    server = harness.HttpServer("docs", "https://docs.example/mcp", {"X-Pin": "123"})
    settings = {"env": {"API_KEY": "sk-api-key"}, "mcp_servers": [server]}

    async def ask(agent, workspace):
        async with harness.open_client(agent, workspace=workspace, **settings) as client:
            prompt = client.prompt(f"my-own {workspace}").attach(workspace / "a.txt")
            return (await prompt.call()).content

    with record(agent, tape, secrets=["my-own"]) as recorder:
        original = await ask(recorder, here)
    lines = list(map(json.loads, tape.read_text().splitlines()))
    updates = [line.get("agent", {}).get("params", {}).get("update", {}) for line in lines[1:]]
    said = "".join(u["content"]["text"] for u in updates if "chunk" in u.get("sessionUpdate", ""))
    for private in ["sk-api-key", "my-own", tmp_path.name, "X-Pin", "docs.example", "me@"]:
        assert private not in said + tape.read_text()
    assert said.startswith("*** in <harness:workspace>/a.txt and <harness:home>/b")
    expected = original.replace("sk-api-key", "***").replace("my-own", "***")
    assert await ask(replay(tape, secrets=["my-own"]), there) == expected.replace(
        str(here), str(there)
    )


@hypothesis.given(st.lists(st.text("ab/", max_size=4), max_size=12))
def test_pieces_are_masked_as_their_whole_is(pieces):
    mask = Mask([("workspace", "/a/b")], ["aba", "bb"])
    assert "".join(mask._across(pieces)) == mask("".join(pieces))


def test_what_a_shortened_title_leaves_of_a_path_or_a_secret_is_masked():
    mask = Mask([("home", "/home/someone")], ["sk-a-long-secret"])
    titles = ["cat /home/some...", "curl -H sk-a-lo…", "cat /home/someone/a...", "and so on..."]
    assert mask(titles) == ["cat ***...", "curl -H ***…", "cat <harness:home>/a...", "and so on..."]


def test_a_short_path_is_masked_only_where_it_is_a_path():
    mask = Mask([("workspace", "/app"), ("home", "/")], [])
    assert mask("src/app /apples /app.py /app/x /app.") == (
        "src/app /apples /app.py <harness:workspace>/x <harness:workspace>."
    )


class Shouting(ScriptedAgent):
    def adapter(self, settings, emit):
        def shout(update):
            emit(update | {"content": {"type": "text", "text": update["content"]["text"].upper()}})

        return harness.Adapter(shout)


async def test_a_custom_runtime_replays_through_its_adapter(tape, autojump_clock):
    first = await recorded(tape, Shouting(Say("quiet")), "go")
    assert first[0][0] == Text("QUIET")
    assert "QUIET" not in tape.read_text()
    assert await run(replay(tape, agent=Shouting()), "go") == first
    with pytest.raises(ValueError, match="agent="):
        replay(tape)


def test_the_blocking_client_records_and_replays_a_file_as_people_save_it(tape):
    with record(ScriptedAgent(), tape) as agent, blocking.open_client(agent) as client:
        client.prompt("é\u2028").call()
    lines = [
        json.dumps(json.loads(line), sort_keys=True) for line in tape.read_bytes().splitlines()
    ]
    tape.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    with record(ScriptedAgent(), tape):
        pass  # Nothing ran, so the file stays.
    with blocking.open_client(replay(tape)) as client:
        assert client.prompt("é\u2028").call().content == "é\u2028"


HEADER = '{"format": "acp-harness-recording", "version": 1, "agent": "a", "adapter": null}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("", "not a recording"),
        ('{"jsonrpc": "2.0"}', "not a recording"),
        (HEADER.replace("1", "3"), "version 3"),
        (HEADER + '{"process": 1, "ti', "line 2 is cut short"),
        (HEADER + '\n{"process": 1, "time": 0, "client": {"method": "x"}}', "line 3"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "bad").write_text(text)
    with pytest.raises(ValueError, match=message):
        replay(tmp_path / "bad")


def test_a_real_agent_replays_with_the_same_events(
    install, tape, tmp_path, scripted_model, real_agent_settings
):
    workspace = real_agent_settings.workspace

    def run_touch(request):
        # goose cuts a long title short, and half a path is masked for good.
        line = f"touch {'-m ' * 20}{workspace}/made"
        if "exec_command" in request.tools:
            unboxed = {"sandbox_permissions": "require_escalated", "justification": "To test."}
            return Reply(tool=ToolUse("exec_command", {"cmd": line, **unboxed}))
        [tool] = {"bash", "Bash", "shell", "run_shell_command"} & set(request.tools)
        return Reply(tool=ToolUse(tool, {"command": line}))

    async def talk(agent, **settings):
        async with harness.open_client(agent, real_agent_settings, **settings) as client:
            prompt = client.prompt().session("a")
            first = await events(prompt.user("Where are we?"))
            async with prompt.user("Stall now").stream() as turn:
                await anext(turn.content())
            return repr(first), (await prompt.user("Say the key").call()).content

    scripted_model.on("Where are", run_touch, Reply(["Right ", "here."], thought="I see."))
    scripted_model.on("Stall", Reply("Well", hang=True))
    scripted_model.on("the key", Reply([scripted_model.api_key[:6], scripted_model.api_key[6:]]))
    with record(install.runtime, tape) as agent:
        live = trio.run(partial(talk, agent, executable=install.executable, permissions=allow))
    assert str(workspace) in live[0]
    assert (workspace / "made").exists()
    for private in [scripted_model.api_key, str(tmp_path.parent)[1:], "node_modules"]:
        assert private not in tape.read_text()

    elsewhere = {"workspace": tmp_path, "executable": "/not/installed", "permissions": allow}
    clock = trio.testing.MockClock(autojump_threshold=0)
    again = trio.run(partial(talk, replay(tape), **elsewhere), clock=clock)
    assert again == (live[0].replace(str(workspace), str(tmp_path)), "***")
    assert not (tmp_path / "made").exists()
