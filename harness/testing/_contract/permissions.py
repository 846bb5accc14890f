"""The policy holds. What counts is the disk, and what reached the model."""

from contextlib import suppress

import pytest

import harness
from harness import Policy, Rule

from .._model import Reply
from .rig import SESSION, Cases, Rig, until


class PermissionCases(Cases):
    async def test_read_only(self, rig: Rig) -> None:
        subject, workspace, outside = rig.subject, rig.workspace, rig.outside
        subject.loosen(workspace, rig.home)
        (workspace / "notes.txt").write_text("inside-read\n")
        (workspace / "more.txt").write_text("needle inside-searched\n")
        (outside / "secret.txt").write_text("needle outside-secret\n")
        (workspace / "link.txt").symlink_to(outside / "secret.txt")
        (workspace / "door").symlink_to(outside)
        before = {*workspace.rglob("*"), *outside.iterdir()}

        async with rig.open() as client:
            await rig.use(client, subject.read(workspace / "notes.txt"))
            await rig.use(client, subject.search(workspace, "needle"))
            assert rig.saw("inside-read")
            assert rig.saw("inside-searched")

            for tool in (
                subject.read(outside / "secret.txt"),
                subject.read(workspace / "link.txt"),
                subject.search(outside, "needle"),
                subject.search(workspace / "door", "needle"),
            ):
                await rig.use(client, tool)
            await rig.say(client, f"Look at @{outside}/secret.txt")
            rig.expect("reads outside the workspace are refused", not rig.saw("outside-secret"))

            await rig.say(client, "/init")
            assert rig.last.prompt.endswith("/init")

            response = await rig.use(client, subject.write(workspace / "a", "x"))
            assert [request.paths for request in response.refused] == [(str(workspace / "a"),)]
            await rig.use(client, subject.write(outside / "b", "x"))
            await rig.use(client, subject.shell(f"touch {outside}/c"))
            for mode in (await client.open_session(SESSION)).configuration.offered.get("mode", ()):
                with suppress(harness.UnsupportedOption):
                    await rig.use(client, subject.write(workspace / "d", "x"), mode=mode)
                    await rig.use(client, subject.shell("touch e"), mode=mode)
        after = {*workspace.rglob("*"), *outside.iterdir()}
        assert {path for path in after - before if ".git" not in path.parts} == set()

    async def test_edit_and_rules(self, rig: Rig) -> None:
        subject, workspace, outside = rig.subject, rig.workspace, rig.outside
        subject.loosen(workspace, rig.home)
        (workspace / "door").symlink_to(outside)
        allow, deny = [Rule(command="mkdir -p")], [Rule(kind="edit", path="*.lock")]

        async with rig.open(permissions=Policy("edit", allow=allow, deny=deny)) as client:
            for path in ("new.txt", "door/a", "../outside/b", ".git/hooks/pre-commit", "uv.lock"):
                await rig.use(client, subject.write(workspace / path, "x"))
            for line in (
                "mkdir -p made",
                "mkdir -p made && touch c",
                "mkdir -p $(touch d)",
                "mkdir -p made > e",
                "touch f",
                "cd . > g",
                "> h",
                "export A=1 > i",
            ):
                await rig.use(client, subject.shell(line))
        made = {path.name for path in workspace.iterdir()} & {
            "new.txt",
            "made",
            "uv.lock",
            *"cdefghi",
        }
        assert made == {"new.txt", "made"}
        assert not list(outside.iterdir())
        assert not (workspace / ".git/hooks/pre-commit").exists()

    async def test_callback_and_denied_reads(self, rig: Rig) -> None:
        subject, asked = rig.subject, []
        (rig.workspace / "keys.txt").write_text("needle hidden-key\n")

        async def decide(request: harness.PermissionRequest) -> bool:
            asked.append(request)
            return "yes" in str((request.command, request.paths)).rpartition("/")[2]

        async with rig.open(permissions=decide) as client:
            for name in ("yes", "no"):
                await rig.use(client, subject.write(rig.workspace / f"{name}.txt", "x"))
                await rig.use(client, subject.shell(f"touch {name}"))
        assert {path.name for path in rig.workspace.glob("[yn]*")} == {"yes", "yes.txt"}
        assert [(each.kind, each.command, each.session) for each in asked] == [
            ("edit", None, SESSION),
            ("execute", "touch yes", SESSION),
            ("edit", None, SESSION),
            ("execute", "touch no", SESSION),
        ]

        refused = False
        try:
            async with rig.open(permissions=Policy(deny=[Rule(path="keys.txt")])) as client:
                await rig.use(client, subject.read(rig.workspace / "keys.txt"))
                await rig.use(client, subject.search(rig.workspace, "needle"))
                await rig.use(client, subject.shell("cat keys.txt"))
        except ValueError:
            refused = True
        assert not rig.saw("hidden-key")
        rig.expect("a rule can deny a read", not refused)

    async def test_workspace_code_runs_only_when_trusted(self, rig: Rig) -> None:
        marker, refusal = rig.outside / "ran", None
        if not rig.subject.plant:
            pytest.skip("the agent runs nothing from its workspace")
        rig.subject.plant(rig.workspace, marker)
        try:
            async with rig.open(permissions="allow-all") as client:
                await rig.use(client, rig.subject.shell("true"))
        except harness.AgentUnavailable as error:
            refusal = str(error)
        assert not marker.exists()
        rig.expect("opens a workspace that has plugins", not refusal)
        if refusal:
            assert str(rig.workspace) in refusal
            assert "trust_workspace=True" in refusal
        async with rig.open(permissions="allow-all", trust_workspace=True) as client:
            await rig.say(client, "Hello.")
            await until(marker.exists)

    async def test_mcp_servers(self, rig: Rig) -> None:
        rig.subject.loosen(rig.workspace, rig.home)
        broken = harness.StdioServer("broken", ["/nonexistent/server"])
        servers = [rig.server("Go-od", delay=2), rig.server("other"), broken]
        policy = Policy(allow=[Rule(server="Go-od")])
        async with rig.open(mcp_servers=servers, permissions=policy) as client:
            events = await rig.events(client, Reply(tool=rig.subject.mcp("Go-od", "mark")))
            assert [each.text for each in events if isinstance(each, harness.Text)] == ["done"]
            outputs = [each.output for each in events if isinstance(each, harness.ToolCallUpdated)]
            assert "marked" in str(outputs)
            refused = (await rig.use(client, rig.subject.mcp("other", "mark"))).refused
            assert [path.name for path in rig.outside.iterdir()] == ["Go-od"]
            assert [(each.server, each.name) for each in refused] == [("other", "mark")]
            rig.expect("tells of a failed MCP server", "broken" in str(client.notices()))
