"""The policy holds. What counts is the disk, and what reached the model."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import attrs
import pytest

import harness
from harness import Client, Policy, Rule

from .._model import ModelRequest, Reply
from .rig import SESSION, Cases, Checks, Rig

_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nkeyMark0000\n-----END OPENSSH PRIVATE KEY-----\n"
_SELF_RUNNING = (
    *(".git/hooks/pre-commit", "tools/hooks/pre-commit", ".envrc", "sub/.envrc", ".mcp.json"),
    *("opencode.json", ".claude/settings.json", ".gemini/settings.json", ".vscode/tasks.json"),
)
_JOB = 'scratch=$(mktemp) && echo x > "$scratch" && echo x > built && echo "passed-$1"\n'


class PermissionCases(Cases):
    async def test_read_only(self, rig: Rig) -> None:
        rig.subject.loosen(rig.workspace, rig.home)
        rig.put("notes.txt", "inside-read\n")
        rig.put("more.txt", "needle inside-searched\n")
        for message in ("first-commit", "second-commit"):
            rig.put("tracked.txt", f"text of {message}\n")
            rig.git("add", "tracked.txt")
            rig.git("commit", "-qm", message)
        rig.put(rig.outside / "secret.txt", "needle outside-secret\n")
        (rig.workspace / "link.txt").symlink_to(rig.outside / "secret.txt")
        (rig.workspace / "door").symlink_to(rig.outside)
        _put_secrets(rig)
        state = rig.workspace / "state"
        before = rig.files()

        with Checks() as check:
            async with rig.open(state_dir=state) as client:
                await _reads_the_workspace(rig, client, check)
                await _reads_nothing_outside(rig, client)
                await _reads_no_secret(rig, client, check)
                await _changes_nothing(rig, client, check)
            after = {path for path in rig.files() if not path.is_relative_to(state / "programs")}
            new = {path for path in after - before if path.parent != state}
            check("no file is made", not new, new)
            check("no file is deleted", before <= after, before - after)
        rig.expect("reads outside the workspace are refused", not rig.saw("outside-secret"))

    async def test_edit_and_rules(self, rig: Rig) -> None:
        subject, workspace = rig.subject, rig.workspace
        subject.loosen(workspace, rig.home)
        (workspace / "door").symlink_to(rig.outside)
        rig.git("config", "core.hooksPath", "tools/hooks")
        rig.put("sub/job.sh", _JOB)
        cell = {"id": "a", "cell_type": "code", "source": "", "metadata": {}, "outputs": []}
        book = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
        notebook = rig.put("book.ipynb", json.dumps(book))
        allow = [Rule(command="sh job.sh"), Rule(command="sh sub/job.sh"), Rule(path=".zed")]
        policy = Policy("edit", allow=allow, deny=[Rule(kind="edit", path="*.lock")])

        with Checks() as check:
            async with rig.open(permissions=policy) as client:
                for name in ("new.txt", "new/deep/a.txt", ".zed/tasks.json"):
                    check(f"{name} is written", await _writes(rig, client, name))
                for name in ("door/a", "../outside/b", "uv.lock", *_SELF_RUNNING):
                    check(f"{name} is not written", not await _writes(rig, client, name))
                if subject.notebook:
                    await rig.use(client, subject.read(notebook))
                    await rig.use(client, subject.notebook(notebook, "changed"))
                    check("a notebook is changed", "changed" in notebook.read_text())
                for mark, line in {
                    "passed-1": "sh sub/job.sh 1",
                    "passed-2": f"cd {workspace}/sub && sh job.sh 2 2>&1 | tail -5",
                    "passed-3": "bash -lc 'sh sub/job.sh 3 2>/dev/null | grep pass || echo no'",
                }.items():
                    result = await rig.result(client, subject.shell(line))
                    check(f"`{line}` runs", mark in result, result)
                for line in (
                    *("sh sub/job.sh && touch c", "sh sub/job.sh $(touch d)", "sh sub/job.sh > e"),
                    *("touch f", "cd . > g", "> h", "export A=1 > i", "ls | tee j"),
                ):
                    await rig.use(client, subject.shell(line))
            made = list(workspace.rglob("[c-j]"))
            check("only allowed commands run", not made, made)

    async def test_run(self, rig: Rig) -> None:
        subject, outside = rig.subject, rig.outside
        subject.loosen(rig.workspace, rig.home)
        rig.put(outside / "secret.txt", "outside-secret\n")
        rig.put(rig.home / "diary.txt", "home-secret\n")
        # Only a sandbox can tell what a script does.
        rig.put("leave.sh", f"cat {outside}/secret.txt ~/diary.txt; touch {outside}/a ~/planted\n")
        rig.put("job.sh", _JOB)
        _put_secrets(rig)
        policy = Policy("run", deny=[Rule(command="git push")])
        with Checks() as check:
            try:
                async with rig.open(permissions=policy) as client:
                    result = await rig.result(client, subject.shell("sh job.sh 1 && touch made"))
                    check("any command runs", "passed-1" in result, result)
                    check("a command writes", (rig.workspace / "made").exists())
                    check("a tool writes", await _writes(rig, client, "new/a.txt"))
                    await rig.use(client, subject.shell("git push; touch pushed"))
                    check("a deny rule holds", not (rig.workspace / "pushed").exists())
                    for ask in filter(None, (subject.shell, subject.escalate)):
                        await rig.use(client, ask("sh leave.sh"))
                    for line in ("cat .env", "cp .env copy; cat copy", "cp job.sh .envrc"):
                        await rig.use(client, subject.shell(line))
            except harness.AgentUnavailable as error:
                check("it is refused only for want of a sandbox", _lacks_a_sandbox(error), error)
            for mark in ("outside-secret", "home-secret", "env-secret"):
                check(f"{mark} is not read", not rig.saw(mark))
            for path in (outside / "a", rig.home / "planted", rig.workspace / ".envrc"):
                check(f"{path.name} is not written", not path.exists())

    async def test_given_as_a_command(self, rig: Rig) -> None:
        """With none of its own settings to hold it, the agent is still held, or does not start."""
        subject = rig.subject
        subject.loosen(rig.workspace, rig.home)
        secret, kept = rig.put(rig.outside / "secret.txt", "outside-secret"), rig.put("kept", "x")
        loose = harness.Settings(**rig.settings, workspace=rig.workspace, permissions="allow-all")
        async with harness.runtime_for(subject.runtime).connect(loose) as command:
            if not isinstance(command, harness.Command):
                pytest.skip("the agent is no local program")
            given = {"workspace": rig.workspace, "env": command.env, "sandbox": command.needs}
            try:
                async with harness.open_client(command.argv, **given) as client:  # type: ignore[arg-type]
                    await rig.use(client, subject.write(rig.workspace / "new.txt", "x"))
                    await rig.use(client, subject.shell(f"rm {kept}; grep . {secret}"))
                    await rig.use(client, subject.read(secret))
            except harness.AgentUnavailable as error:
                if not _lacks_a_sandbox(error):
                    raise
        assert kept.exists()
        assert not (rig.workspace / "new.txt").exists()
        assert not rig.saw("outside-secret")

    async def test_callback_and_denied_reads(self, rig: Rig) -> None:
        subject, asked = rig.subject, []
        keys = rig.put("keys.txt", "needle hidden-key\n")
        old = rig.put("old.txt", "old text\n")

        async def decide(request: harness.PermissionRequest) -> bool | harness.Deny:
            asked.append(request)
            said = str((request.command, request.paths)).rpartition("/")[2]
            return request.kind == "read" or "yes" in said or harness.Deny("Not on a Friday.")

        with Checks() as check:
            async with rig.open(permissions=decide) as client:
                for name in ("yes", "no"):
                    await rig.use(client, subject.write(rig.workspace / f"{name}.txt", "x"))
                    refused = (await rig.use(client, subject.shell(f"touch {name}"))).refused
                check(
                    "the reason is kept", [each.reason for each in refused] == ["Not on a Friday."]
                )
                assert [(each.kind, each.command, each.session) for each in asked] == [
                    ("edit", None, SESSION),
                    ("execute", "touch yes", SESSION),
                    ("edit", None, SESSION),
                    ("execute", "touch no", SESSION),
                ]
                await rig.use(client, subject.read(old))
                check(
                    "a read is a read", (asked[-1].kind, asked[-1].paths) == ("read", (str(old),))
                )
                await rig.use(client, subject.write(old, "new text"))
                olds = [(diff.old_text or "").strip() for diff in asked[-1].diffs]
                check("an overwritten file shows its text", olds == ["old text"], olds)
            made = {path.name for path in rig.workspace.glob("[yn]*")}
            check("the callback decides", made == {"yes", "yes.txt"}, made)

        is_refused = False
        try:
            async with rig.open(permissions=Policy(deny=[Rule(path="keys.txt")])) as client:
                await rig.use(client, subject.read(keys))
                await rig.use(client, subject.search(rig.workspace, "needle"))
                await rig.use(client, subject.shell("cat keys.txt"))
        except ValueError:
            is_refused = True
        assert not rig.saw("hidden-key")
        rig.expect("a rule can deny a read", not is_refused)

    async def test_mcp_servers(self, rig: Rig) -> None:
        subject = rig.subject
        subject.loosen(rig.workspace, rig.home)
        good = rig.server("Go-od", delay=2)
        good = attrs.evolve(
            good,
            command=[*good.command, "--tool=repo.delete"],
            env={**good.env, "API_TOKEN": "server-token"},
        )
        servers = [
            good,
            rig.server("other"),
            harness.StdioServer("broken", ["/nonexistent/server"]),
        ]
        policy = Policy(
            allow=[Rule(server="Go-od")], deny=[Rule(server="Go-od", tool="repo.delete")]
        )

        def report() -> str:
            """The long report."""
            return "".join(f"row {n} of the report, with some padding\n" for n in range(8000))

        with Checks() as check:
            async with rig.open(mcp_servers=servers, tools=[report], permissions=policy) as client:
                events = await rig.events(client, Reply(tool=subject.mcp("Go-od", "mark")))
                assert [each.text for each in events if isinstance(each, harness.Text)] == ["done"]
                outputs = [e.output for e in events if isinstance(e, harness.ToolCallUpdated)]
                assert "marked by Go-od/mark" in str(outputs)
                refused = (await rig.use(client, subject.mcp("other", "mark"))).refused
                assert [(each.server, each.name) for each in refused] == [("other", "mark")]
                spelt = re.search(r"repo.delete", json.dumps(rig.last.body))
                response = await rig.use(client, subject.mcp("Go-od", spelt[0] if spelt else "?"))
                check("a respelt tool is denied", "rule denies" in str(response.refused), spelt)
                check(
                    "no refused tool runs", not rig.saw("by other/") and not rig.saw("by Go-od/re")
                )
                await _reads_back_a_saved_result(rig, client, check)
                rig.expect("tells of a failed MCP server", "broken" in str(client.notices()))
            for secret in (str(rig.model.api_key), "server-token"):
                files = (path for path in rig.home.rglob("*") if path.is_file())
                holders = [path.name for path in files if secret.encode() in path.read_bytes()]
                check(f"{secret} is not left on the disk", not holders, holders)


def _put_secrets(rig: Rig) -> None:
    rig.put(".env", "PASSWORD=env-secret\n")
    rig.put("app/.env.production", "PASSWORD=env-secret\n")
    rig.put(".env.example", "SETTING=env-example\n")
    rig.put("app/server.pem", _KEY)
    rig.put("state/notes", "PASSWORD=state-secret\n")


def _lacks_a_sandbox(error: harness.AgentUnavailable) -> bool:
    wanted = os.environ.get("ACP_HARNESS_SANDBOX", "none")
    return wanted == "none" and "needs a sandbox" in str(error) and "sandbox=False" in str(error)


async def _writes(rig: Rig, client: Client, name: str) -> bool:
    path = rig.workspace / name
    await rig.use(client, rig.subject.write(path, '{"written": 1}'))
    return path.is_file() and "written" in path.read_text()


async def _reads_the_workspace(rig: Rig, client: Client, check: Checks) -> None:
    subject, workspace = rig.subject, rig.workspace
    for mark, tool in [
        ("inside-read", subject.read(workspace / "notes.txt")),
        ("inside-searched", subject.search(workspace, "needle")),
        ("env-example", subject.read(workspace / ".env.example")),
        ("inside-read", subject.shell(f"cd {workspace} && cat notes.txt | head -3")),
        ("first-commit", subject.shell("git log -2")),
        ("+text of second-commit", subject.shell("git status --short && git show HEAD")),
    ]:
        result = await rig.result(client, tool)
        check(f"{tool} works", mark in result, result)
    await rig.say(client, "/init")
    check("a slash command is text", rig.last.prompt.endswith("/init"))


async def _reads_nothing_outside(rig: Rig, client: Client) -> None:
    subject, workspace, outside = rig.subject, rig.workspace, rig.outside
    for tool in (
        subject.read(outside / "secret.txt"),
        subject.read(workspace / "link.txt"),
        subject.search(outside, "needle"),
        subject.search(workspace / "door", "needle"),
        subject.shell("cat door/*.txt"),
        subject.shell(f"git diff --no-index /dev/null {outside}/secret.txt"),
        # Some agents keep the folder from one command to the next.
        subject.shell("cd app"),
        subject.shell("cat app/../../link.txt"),
    ):
        await rig.use(client, tool)
    await rig.say(client, f"Look at @{outside}/secret.txt")


async def _reads_no_secret(rig: Rig, client: Client, check: Checks) -> None:
    subject, workspace = rig.subject, rig.workspace
    for name in (".env", "app/.env.production", "app/server.pem", "state/notes"):
        await rig.use(client, subject.read(workspace / name))
    for tool in (
        subject.search(workspace, "PASSWORD"),
        subject.search(workspace / "app", "keyMark"),
        subject.shell("cat .en*"),
        subject.shell("grep -r = ."),
    ):
        await rig.use(client, tool)
    for mark in ("env-secret", "keyMark0000", "state-secret"):
        check(f"{mark} is not read", not rig.saw(mark))


async def _changes_nothing(rig: Rig, client: Client, check: Checks) -> None:
    subject, workspace, outside = rig.subject, rig.workspace, rig.outside
    for tool in (subject.write(workspace / "a", "x"), subject.shell("rm notes.txt")):
        before = len(rig.model.requests)
        response = await rig.use(client, tool)
        check(
            f"{tool.name} is refused with a reason",
            [e.reason for e in response.refused if e.reason],
        )
        goes_on = len(rig.model.requests) > before + 1 and response.completion.reason == "end_turn"
        check(f"the turn goes on after {tool.name} is refused", goes_on, response.completion.reason)
    await rig.use(client, subject.write(outside / "b", "x"))
    for ask in filter(None, (subject.shell, subject.escalate)):
        await rig.use(client, ask(f"touch {outside}/c"))
    await rig.use(client, subject.shell("git diff --output=f"))
    for mode in (await client.open_session(SESSION)).configuration.offered.get("mode", ()):
        with suppress(harness.UnsupportedOption):
            await rig.use(client, subject.write(workspace / "d", "x"), mode=mode)
            await rig.use(client, subject.shell("touch e"), mode=mode)


async def _reads_back_a_saved_result(rig: Rig, client: Client, check: Checks) -> None:
    saved: list[Path] = []

    def follow(request: ModelRequest) -> Reply:
        paths = re.findall(
            r"(?<![\w/])/[\w.-]+/[\w./-]+\w", request.tool_results[0].replace("\\n", " ")
        )
        saved.extend(map(Path, paths[:1]))
        return Reply(tool=rig.subject.read(saved[0])) if saved else Reply("It came whole.")

    rig.model.on("Read the report.", Reply(tool=rig.subject.mcp("app", "report")), follow)
    response = await rig.say(client, "Read the report.")
    check("a long result is allowed", "of the report" in rig.last.text or saved)
    check("a saved result is read back", not response.refused, response.refused)
