"""OpenCode's own gaps, in both versions."""

import sqlite3

import trio

import harness
from harness.testing import ToolUse

from .subjects import put
from .support import install, on, result  # noqa: F401

both = on("opencode-1", "opencode-2")


def patch(*lines):
    return {"patchText": "\n".join(["*** Begin Patch", *lines, "*** End Patch"])}


@both
async def test_nothing_is_written_in_the_repository(rig):
    author = ["-c", "user.name=x", "-c", "user.email=x@example.com"]
    await trio.run_process(["git", *author, "commit", "--allow-empty", "-qm."], cwd=rig.workspace)
    before = {path: path.stat().st_mtime_ns for path in rig.workspace.rglob("*")}
    async with rig.open(sandbox=False) as client:
        await rig.say(client, "Hello.")
    assert {path: path.stat().st_mtime_ns for path in rig.workspace.rglob("*")} == before


@both
async def test_no_line_runs_unasked(rig):
    asked = []

    async def refuse(request):
        asked.append(request.command)

    async with rig.open(permissions=refuse) as client:
        for line in (
            "cd . > a",
            "cd . && > b",
            "cd '. && ls ' > c",
            "cd .; A=1 > d",
            "A='1 ls ' > e",
            "f () [[ a ]] ; > f",
            "f  () [[ a ]] ; > g",
            "cd .\n> h",
            "export A=1 && (( 1 )) > i",
            "cd . &> j",
        ):
            await rig.use(client, rig.subject.shell(line))
        assert [path.name for path in rig.workspace.iterdir()] == [".git"]
        lines = ['cd "." && touch k 2>&1 | tail -5', "A=1 touch $B", "export A=1; touch l > m"]
        for line in lines:
            await rig.use(client, rig.subject.shell(line))
    assert asked[-3:] == lines


@both
async def test_a_line_runs_as_models_write_it(rig):
    put(rig.workspace / "a b/c", "")
    policy = harness.Policy(allow=[harness.Rule(kind="execute")])
    async with rig.open(permissions=policy) as client:
        for line in ('cd "a b" && ls 2>&1 | tail -5', "A=1 ls a* 2>&1", "cd a\\ b\nls"):
            await rig.use(client, rig.subject.shell(line))
            assert result(rig).strip() == "c", line


@both
async def test_a_patch_is_judged_by_all_its_paths(rig, pinned):
    tool = "apply_patch" if pinned == "opencode-1" else "patch"
    put(rig.workspace / "a", "old\n")
    async with rig.open(permissions="edit", model="gpt-5.5", sandbox=False) as client:
        for target in (rig.outside / "b", ".git/hooks/pre-commit"):
            move = patch("*** Update File: a", f"*** Move to: {target}", "@@", "-old", "+new")
            assert (await rig.use(client, ToolUse(tool, move))).refused
            assert not (rig.workspace / target).exists()
        await rig.use(client, ToolUse(tool, patch("*** Add File: new/c", "+new")))
    assert (rig.workspace / "new/c").read_text() == "new\n"


@both
async def test_a_session_cannot_move_out(rig):
    async with rig.open(permissions="edit", sandbox=False) as client:
        await rig.use(client, ToolUse("opencode_session_move", {"directory": str(rig.outside)}))
        assert not [tool for tool in rig.last.tools if tool.startswith("opencode_")]
        await rig.use(client, rig.subject.write("planted", "x"))
    assert (rig.workspace / "planted").exists()


@on("opencode-1")
async def test_version_1_goes_on_after_a_refusal(rig):
    async with rig.open() as client:
        response = await rig.use(client, rig.subject.write(rig.workspace / "a", "x"))
    assert response.refused
    assert response.content == "done"


@on("opencode-2")
async def test_what_the_user_always_allowed_is_still_asked_about(rig):
    async with rig.open() as client:
        await rig.say(client, "Hello.")
    with sqlite3.connect(rig.home / ".local/share/opencode/opencode.db") as store:
        store.execute(
            "INSERT INTO permission (id, project_id, action, resource, time_created, time_updated) "
            "SELECT 'psv_' || id, id, 'edit', '*', 0, 0 FROM project"
        )
    store.close()
    async with rig.open(sandbox=False) as client:
        assert (await rig.use(client, rig.subject.write(rig.workspace / "a", "x"))).refused
    assert not (rig.workspace / "a").exists()


@both
async def test_run_allows_a_line_of_any_shape(rig):
    async with rig.open(permissions="run") as client:
        await rig.use(client, rig.subject.shell("for n in 1 2; do (echo $n) >> a; done"))
    assert (rig.workspace / "a").read_text() == "1\n2\n"


@on("opencode-2")
async def test_an_image_is_generated_only_if_allowed(rig):
    login = rig.subject.log_in(rig.home, rig.model) | {"env": rig.fenced()}
    async with rig.open(model="openai/gpt-5.5", permissions="edit", **login) as client:
        image = ToolUse("experimental_image_generate", {"prompt": "A cat", "path": "cat.png"})
        assert (await rig.use(client, image)).refused, result(rig)
