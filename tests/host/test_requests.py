"""Files and terminals, for an agent that leaves them to its client."""

import json

import pytest
import trio

import harness
from harness import Policy, Rule
from harness.testing import Ask, Call, ScriptedAgent, Sleep

from ..sandbox.backends import descendant


class Delegating(ScriptedAgent):
    def client_capabilities(self, settings):
        return {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}


@pytest.fixture
def run(tmp_path):
    async def run(*steps, **settings):
        async with harness.open_client(
            Delegating(*steps), workspace=tmp_path, **settings
        ) as client:
            return await client.prompt("go").call()

    return run


def read(path, **more):
    return Call("fs/read_text_file", {"path": str(path), **more})


def write(path):
    return Call("fs/write_text_file", {"path": str(path), "content": "né\r\n"})


async def test_files_obey_the_policy(run, tmp_path):
    path = tmp_path / "new/a.txt"
    assert (await run(write(path))).refused[0].paths == (str(path),)
    assert not path.parent.exists()
    await run(write(path), permissions="edit")
    assert path.read_bytes() == "né\r\n".encode()
    assert json.loads((await run(read(path))).content) == {"content": "né\r\n"}
    assert (await run(read(__file__))).refused


async def test_reading_lines_and_what_is_no_text_file(run, tmp_path):
    (tmp_path / "a").write_text("1\n2\n3\n4")
    (tmp_path / "binary").write_bytes(b"\xff")
    assert json.loads((await run(read("a", line=2, limit=2))).content) == {"content": "2\n3\n"}
    assert "not found" in (await run(read("missing"))).content
    assert "not found" in (await run(read("/dev/zero"), permissions="allow-all")).content
    assert "utf-8" in (await run(read("binary"))).content


async def test_a_grant_covers_one_write(run, tmp_path):
    asked = []

    async def first_only(request):
        asked.append(request.kind)
        return len(asked) == 1

    steps = [read("a"), write("a"), write("a"), write("b")]
    response = await run(Ask("edit", "edit", paths=["a"], allowed=steps), permissions=first_only)
    assert (asked, len(response.refused)) == (["edit"] * 3, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


async def test_nothing_local_is_offered_to_an_agent_elsewhere(run):
    for step in (read("a"), Call("terminal/create", {"command": "true"})):
        response = await run(step, permissions="allow-all", agent_workspace="/srv")
        assert json.loads(response.content)["code"] == -32601


async def test_a_terminal_obeys_the_policy_and_ends_with_its_turn(tmp_path):
    (tmp_path / "job").write_text("echo $$ > pid.new; mv pid.new pid; exec sleep 600")
    calls = [Call("terminal/create", {"command": line}) for line in ("touch no", "sh job")]
    agent, policy = Delegating(*calls, Sleep()), Policy(allow=[Rule(command="sh job")])
    unconfined = {"permissions": policy, "sandbox": False}  # Or its process id means nothing here.
    async with harness.open_client(agent, workspace=tmp_path, **unconfined) as client:
        with trio.fail_after(60):
            async with client.prompt("go").session("a").stream():
                while not (tmp_path / "pid").exists():  # noqa: ASYNC110
                    await trio.sleep(0.01)
                command = descendant((tmp_path / "pid").read_text())
            while command.is_running():  # noqa: ASYNC110
                await trio.sleep(0.01)
    assert not (tmp_path / "no").exists()


async def test_the_model_is_told_why(run):
    async def decide(request):
        return harness.Deny("Fridays are for reading.")

    for step in (write("a"), read("a"), Call("terminal/create", {"command": "touch a"})):
        response = await run(step, permissions=decide)
        assert "Fridays are for reading." in json.loads(response.content)["message"]
        assert [each.reason for each in response.refused] == ["Fridays are for reading."]
    assert "outside the workspace" in (await run(read(__file__))).content


async def test_an_overwritten_file_is_not_shown_as_new(run, tmp_path):
    shown = []

    async def decide(request):
        shown.extend(diff.old_text for diff in request.diffs)

    (tmp_path / "a").write_text("old")
    (tmp_path / ".env").write_text("hunter2")
    ask = Ask("write", "edit", input={"path": "a", "content": "new"})
    await run(ask, write("a"), write("new"), write(".env"), permissions=decide)
    assert shown[:3] == ["old", "old", None]
    assert "cannot be shown" in shown[3]
    assert (await run(ask)).refused[0].diffs[0].old_text == "old"


async def test_a_commands_grant_is_for_its_folder(run, tmp_path):
    steps = [Call("terminal/create", {"command": "cat passwd", "cwd": "/etc"})]
    response = await run(Ask("cat", input={"command": "cat passwd"}, allowed=steps))
    assert [each.paths for each in response.refused] == [("/etc/passwd",)]


async def test_an_adapter_vouches_for_the_read_of_one_file(tmp_path):
    class Vouching(harness.Adapter):
        async def permission(self, request, params):
            return None if request.paths == (str(saved),) else request

    class Saving(Delegating):
        def adapter(self, settings, emit):
            return Vouching(emit)

    saved, work = tmp_path / "saved", tmp_path / "work"
    saved.write_text("the result")
    work.mkdir()
    agent = Saving(read(saved), read(__file__), write(saved))
    async with harness.open_client(agent, workspace=work) as client:
        response = await client.prompt("go").call()
    assert "the result" in response.content
    assert [each.paths for each in response.refused] == [(__file__,), (str(saved),)]
