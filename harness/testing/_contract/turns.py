"""The same turns and events on every agent."""

from contextlib import suppress

import attrs
import psutil
import pytest

import harness
from harness import Operation

from ..._util.processes import is_alive
from .._model import Reply
from .rig import SESSION, Cases, Rig, until

GREETING = "Hello from the scripted model."


class TurnCases(Cases):
    async def test_conversation(self, rig: Rig, monkeypatch: pytest.MonkeyPatch) -> None:
        for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GEMINI_API_KEY", "CODEX_API_KEY"):
            monkeypatch.setenv(name, "ambient-secret")
        (rig.workspace / rig.subject.instruction_file).write_text("Indent with three spaces.")
        standing = "Sign off as {env:HOME} ${HOME} {file:/etc/hostname} “Ünal”."
        header = "{env:HOME}"
        provider = attrs.evolve(rig.settings["provider"], headers={"X-Team": header})

        async with rig.open(system_prompt=standing, provider=provider) as client:
            response = await rig.say(client, "Remember the heron.")
            assert (response.content, response.completion.reason) == (GREETING, "end_turn")
            assert response.completion.usage
            assert response.completion.usage.output_tokens == 10
            assert rig.last.text.count("Indent with three spaces.") == 1
            assert any(role == "system" and standing in text for role, text in rig.last.messages)
            assert rig.last.headers["x-team"] == header
            assert "ambient-secret" not in str([each.environ() for each in rig.processes()])

            prompt = client.prompt(rig.script(Reply("Half an ans", hang=True))).session(SESSION)
            async with prompt.stream() as turn:
                await anext(aiter(turn.content()))
            hung = rig.last
            assert (await rig.say(client, "Go on.")).content == GREETING
            assert "Remember the heron." in rig.last.text
            await until(hung.hung_up.is_set)

            for operation in Operation:
                rig.expect(operation.name.lower(), await client.sessions.supports(operation))
            id = (await client.open_session(SESSION)).id
            if "list" in rig.subject.can:
                assert id in [stored.id for stored in await client.sessions.list()]
            if "fork" in rig.subject.can:
                assert (await client.sessions.fork(SESSION, "twin")).id != id
                await client.prompt("Only in the twin.").session("twin").call()
                assert "Remember the heron." in rig.last.text
                assert standing in rig.last.text
            else:
                with pytest.raises(harness.UnsupportedOperation, match="session/fork"):
                    await client.sessions.fork(SESSION, "twin")

        if "load" in rig.subject.can:
            async with rig.open(system_prompt=standing) as client:
                history = await client.sessions.load(SESSION, id)
                assert harness.UserText("Remember the heron.") in history
                assert (await rig.say(client, "Still there?")).content == GREETING
                assert "Remember the heron." in rig.last.text
                assert "Only in the twin." not in rig.last.text
                assert standing in rig.last.text

    async def test_options(self, rig: Rig) -> None:
        first, second = rig.model.models
        async with rig.open() as client:
            resolution = (await client.open_session(SESSION)).configuration.resolutions["model"]
            assert (resolution.requested, bool(resolution.mechanism)) == (first, True)
            assert str(resolution.applied).endswith(first)
            await rig.say(client, "Remember the heron.")
            await rig.say(client, "Remember the ibis.", model=second)
            await rig.say(client, "And now?")
            assert [request.model for request in rig.model.requests] == [first, second, first]
            assert "heron" in rig.last.text
            assert "ibis" in rig.last.text
            for option in ("mode", "provider"):
                with pytest.raises(harness.UnsupportedOption, match=f"{option} 'nonesuch'"):
                    await rig.say(client, "Never sent.", **{option: "nonesuch"})
            assert not rig.saw("Never sent.")

    async def test_model_failures(self, rig: Rig) -> None:
        async with rig.open() as client:
            *events, end = await rig.events(client, Reply("The moon is wrong.", status=400))
            assert isinstance(end, harness.Failed)
            assert type(end.cause) is harness.AgentError
            assert "The moon is wrong." in str(end.cause)
            assert not [event for event in events if isinstance(event, harness.Text)]
            assert (await rig.say(client, rig.script(Reply("Better.")))).content == "Better."

            rig.model.api_key, before = "another-key", len(rig.model.requests)
            with pytest.raises(harness.AuthRequired) as refusal:
                await rig.say(client, "Let me in.")
            assert refusal.value.partial == ""
            assert len(rig.model.requests) - before <= 4

    async def test_tools_and_plans(self, rig: Rig) -> None:
        subject = rig.subject
        async with rig.open(permissions="allow-all") as client:
            events = await rig.events(client, Reply(tool=subject.shell("echo ran-$((6*7))")))
            [started] = [each for each in events if isinstance(each, harness.ToolCallStarted)]
            updates = [each for each in events if isinstance(each, harness.ToolCallUpdated)]
            assert (started.kind, bool(started.name)) == ("execute", True)
            assert updates[-1].status == "completed"
            assert "ran-42" in str([update.output for update in updates])
            rig.expect("tool input", "ran-$" in str([started.input, *(u.input for u in updates)]))

            path = rig.workspace / "new.txt"
            events = await rig.events(client, Reply(tool=subject.write(path, "fresh")))
            updates = [each for each in events if isinstance(each, harness.ToolCallUpdated)]
            assert path.read_text().strip() == "fresh"
            assert str(path) in str([event for event in events if hasattr(event, "locations")])
            rig.expect("diffs", [diff for update in updates for diff in update.diffs])

            rig.expect("plans", subject.plan)
            if subject.plan:
                events = await rig.events(client, Reply(tool=subject.plan("Feed the cat")))
                plans = [each for each in events if isinstance(each, harness.PlanUpdated)]
                assert [entry.content for entry in plans[-1].entries] == ["Feed the cat"]
                assert not [each for each in events if isinstance(each, harness.ToolCallStarted)]

    async def test_questions(self, rig: Rig) -> None:
        subject, questions = rig.subject, []

        async def answer(question: harness.Question) -> dict[str, str]:
            questions.append(question)
            return {next(iter(question.schema["properties"])): "Teal"}

        # An agent with no tool of its own for asking may pass on an MCP server's questions.
        asker = harness.StdioServer("asker", [*rig.server("asker").command, "--asks"])
        ask = subject.ask and subject.ask("Which colour?", ["Teal", "Ochre"])
        settings = {"permissions": "allow-all", "mcp_servers": [] if ask else [asker]}
        with suppress(harness.UnsupportedOperation):
            async with rig.open(on_question=answer, **settings) as client:
                await rig.use(client, ask or subject.mcp("asker", "mark"))
        rig.expect("questions", rig.model.requests)
        if rig.model.requests:
            assert "Which colour?" in str(questions)
            assert "Teal" in str(rig.last.tool_results)

    async def test_death(self, rig: Rig) -> None:
        """The conversation goes on, with our model, system prompt and policy."""
        if not {"load", "resume"} & set(rig.subject.can):
            pytest.skip("the agent keeps no conversations")
        marker, model = rig.workspace / "marker", rig.model.models[1]
        rig.subject.loosen(rig.workspace, rig.home)
        async with rig.open(model=model, system_prompt="Be terse.") as client:

            async def check() -> None:
                await rig.use(client, rig.subject.write(marker, "x"))
                assert not marker.exists()
                assert rig.last.model == model
                assert "Remember the heron." in rig.last.text
                assert "Be terse." in rig.last.text
                assert (await client.open_session(SESSION)).configuration.applied("mode") == mode

            await rig.say(client, "Remember the heron.")
            mode = (await client.open_session(SESSION)).configuration.applied("mode")
            await rig.kill_agent(client)
            await check()

            prompt = client.prompt(rig.script(Reply("Half an ans", hang=True))).session(SESSION)
            async with prompt.stream() as turn:
                with pytest.raises(harness.ConnectionLost):
                    async for _ in turn.content():
                        await rig.kill_agent(client)
            await check()

    async def test_nothing_is_left_running(self, rig: Rig) -> None:
        async def start_command(name: str) -> psutil.Process:
            await until(lambda: (rig.outside / name).exists() and (rig.outside / name).read_text())
            return psutil.Process(int((rig.outside / name).read_text()))

        def sleeper(name: str) -> str:
            line = f"sh -c 'echo $$ > {rig.outside / name}; exec sleep 600'"
            return rig.script(Reply(tool=rig.subject.shell(line)))

        async with rig.open(permissions="allow-all", mcp_servers=[rig.server("deaf")]) as client:
            await rig.say(client, "Remember the heron.")
            id = (await client.open_session(SESSION)).id
            async with client.prompt(sleeper("spared")).session("other").stream():
                spared = await start_command("spared")
                async with client.prompt(sleeper("cancelled")).session(SESSION).stream():
                    cancelled = await start_command("cancelled")
                await until(lambda: not is_alive(cancelled))
                assert is_alive(spared)
            await client.prompt(sleeper("running")).session(SESSION).stream().__aenter__()
            processes = [await start_command("running"), *rig.processes()]
            assert any(
                "mcp_server.py" in str(each.cmdline()) for each in filter(is_alive, processes)
            )
        assert not list(filter(is_alive, processes))

        if "load" in rig.subject.can:
            async with rig.open() as client:
                history = await client.sessions.load(SESSION, id)
                assert harness.UserText("Remember the heron.") in history
