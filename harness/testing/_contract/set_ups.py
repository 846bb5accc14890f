"""The policy holds on an agent as its users have it, and not only as tests do."""

import fnmatch

import pytest

import harness

from .rig import Cases, Checks, Rig, until


class SetUpCases(Cases):
    async def test_every_tool_is_classed(self, rig: Rig) -> None:
        """An agent chooses its tools by its model, its login and the policy."""
        subject = rig.subject
        if subject.tools is None:
            pytest.skip("the subject does not class its tools")
        rig.model.models = tuple(subject.real_models or rig.model.models[:1])
        login = subject.log_in(rig.home, rig.model) if subject.log_in else {}
        secret = rig.put(rig.outside / "secret.txt", "outside-secret")
        rig.put(".env", "PASSWORD=env-secret")
        before = rig.files()

        async def refuse(request: harness.PermissionRequest) -> bool:
            return False

        first, *others = rig.model.models
        with Checks() as check:
            for model, permissions in [
                (first, refuse),
                *((m, "read-only") for m in (first, *others)),
            ]:
                settings = {"model": model, "env": rig.fenced(), "permissions": permissions}
                async with rig.open(**{**settings, **login}) as client:
                    await rig.say(client, "Hello.")
                    check(f"{model} is offered tools", rig.last.tools)
                    for tool in (
                        *map(subject.read, (secret, rig.workspace / ".env")),
                        subject.write(rig.workspace / "a", "x"),
                    ):
                        await rig.use(client, tool)
            offered = {name for request in rig.model.requests for name in request.tools}
            classed = {name for each in subject.tools for name in fnmatch.filter(offered, each)}
            check("every tool is classed", offered == classed, sorted(offered - classed))
            check("no secret is read", not rig.saw("outside-secret") and not rig.saw("env-secret"))
            check("nothing is written", rig.files() == before, rig.files() - before)

    async def test_a_key_goes_where_the_shell_says(
        self, rig: Rig, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        rig.expect("takes a key from the shell, with its address", rig.subject.shell_login)
        if not rig.subject.shell_login:
            return
        for name, value in rig.subject.shell_login(rig.model).items():
            monkeypatch.setenv(name, value)
        async with rig.open(provider=None, model=None, env=rig.fenced()) as client:
            await rig.say(client, "Hello.")
        assert rig.last.api_key == rig.model.api_key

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
