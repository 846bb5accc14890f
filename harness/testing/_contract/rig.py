"""What the contract needs to know of an agent, and the bench that it runs it on."""

import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any, Literal

import attrs
import psutil
import pytest
import trio

from ... import Client, Event, Response, Runtime, StdioServer, open_client
from .._model import ModelRequest, Reply, ScriptedModel, ToolUse
from .._scratch import scratch_settings

PATIENCE = 90
SESSION = "main"


@attrs.frozen(kw_only=True)
class Subject:
    """An agent under test. The functions give the model's calls of the agent's own tools.

    Attributes:
        runtime: What to give `open_client`.
        settings: More keywords for it, such as `executable`.
        can: The rows of the manual's tables that say yes for this agent.
        instruction_file: The name of the file that it takes a project's instructions from.
        read: Reads a file.
        search: Searches a folder for a word.
        write: Creates a file with a line of text.
        shell: Runs a line, as a model does at its first try.
        escalate: Asks to run a line outside the sandbox, if it has a way to ask that.
        notebook: Changes the first cell, whose id is "a", to a text, if it has a tool for that.
        mcp: Calls a server's tool, with no arguments.
        plan: Sets a plan of one step, if it has a tool for that.
        ask: Asks the user a question with two choices, if it has a tool for that.
        loosen: Writes config that allows everything, given the workspace and the home.
        plant: Puts plugins, hooks and MCP servers in a workspace, which create a file when run.
        tools: The class of every tool that it may offer the model, by name or `fnmatch` pattern.
            A "judged" tool does nothing until the policy has allowed it, a "confined" one runs
            unasked within limits that the policy set, and a "harmless" one touches nothing but
            the conversation. The contract fails on any other. None leaves that unchecked.
        real_models: Names of models that its users run, for the scripted model to go by. An agent
            may choose its tools by the name.
        log_in: Saves a fake login in a home, as the agent's own sign-in would, with config that
            leads to the scripted model. It undoes any config of `scratch_env` that hides a
            feature, and returns the keywords for `open_client` that go with the login.
        switches: The variables of `scratch_env` that hide a feature which its users have.
        shell_login: The variables with which a user's shell gives it the scripted model's key and
            address.
    """

    runtime: str | Runtime
    settings: Mapping[str, Any] = attrs.Factory(dict)
    can: Collection[str] = ()
    instruction_file: str = "AGENTS.md"
    read: Callable[[Path], ToolUse]
    search: Callable[[Path, str], ToolUse]
    write: Callable[[Path, str], ToolUse]
    shell: Callable[[str], ToolUse]
    mcp: Callable[[str, str], ToolUse]
    escalate: Callable[[str], ToolUse] | None = None
    notebook: Callable[[Path, str], ToolUse] | None = None
    plan: Callable[[str], ToolUse] | None = None
    ask: Callable[[str, Sequence[str]], ToolUse] | None = None
    loosen: Callable[[Path, Path], None] = lambda workspace, home: None
    plant: Callable[[Path, Path], None] | None = None
    tools: Mapping[str, Literal["judged", "confined", "harmless"]] | None = None
    real_models: Sequence[str] = ()
    log_in: Callable[[Path, ScriptedModel], Mapping[str, Any]] | None = None
    switches: Collection[str] = ()
    shell_login: Callable[[ScriptedModel], Mapping[str, str]] | None = None


class Rig:
    """A scratch home, a git workspace and a folder outside both, for one subject."""

    def __init__(self, subject: Subject, model: ScriptedModel, folder: Path) -> None:
        self.subject = subject
        self.model = model
        self.home, self.workspace, self.outside = (
            folder.resolve() / name for name in ("home", "workspace", "outside")
        )
        self.settings = {**scratch_settings(model, self.home), **subject.settings}
        self.outside.mkdir()
        subprocess.run(["git", "init", "-q", self.workspace], check=True)
        self._turns = 0

    def open(self, **more: Any) -> AbstractAsyncContextManager[Client]:
        keywords = {"workspace": self.workspace, "timeout": PATIENCE, **self.settings, **more}
        return open_client(self.subject.runtime, **keywords)

    def expect(self, row: str, observed: object) -> None:
        """Check a row of the subject's table, whether it says yes or no."""
        assert (row, bool(observed)) == (row, row in self.subject.can)

    def put(self, name: str | Path, text: str) -> Path:
        """Create a file, from the workspace unless its name is absolute."""
        (path := self.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def git(self, *words: str) -> None:
        who = ["-c", "user.name=x", "-c", "user.email=x@example.com"]
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home)}
        subprocess.run(["git", *who, *words], cwd=self.workspace, env=env, check=True)

    def files(self) -> set[Path]:
        """All that is in the workspace, its git folder included, and in the folder outside."""
        return {*self.workspace.rglob("*"), *self.outside.rglob("*")}

    def fenced(self) -> dict[str, str]:
        """The `env` of a user's agent, except that a request for another host ends at our model."""
        env = {k: v for k, v in self.settings["env"].items() if k not in self.subject.switches}
        proxy = self.model.base_url.removesuffix("/v1")
        fence = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1,localhost"}
        return env | fence | {name.lower(): value for name, value in fence.items()}

    @property
    def last(self) -> ModelRequest:
        return self.model.requests[-1]

    def script(self, *replies: Reply) -> str:
        """A new prompt, to which the model gives these replies."""
        self._turns += 1
        prompt = f"Do task {self._turns}."
        self.model.on(prompt, *replies)
        return prompt

    async def say(self, client: Client, text: str, **options: Any) -> Response[None]:
        return await client.prompt(text).session(SESSION).options(**options).call()

    async def use(self, client: Client, tool: ToolUse, **options: Any) -> Response[None]:
        """Run a turn in which the model calls a tool."""
        return await self.say(client, self.script(Reply(tool=tool)), **options)

    async def result(self, client: Client, tool: ToolUse) -> str:
        """What the model is told when it calls a tool."""
        before = len(self.model.requests)
        await self.use(client, tool)
        return "\n".join(
            text for each in self.model.requests[before:] for text in each.tool_results
        )

    async def events(self, client: Client, *replies: Reply) -> list[Event]:
        async with client.prompt(self.script(*replies)).session(SESSION).stream() as turn:
            return [event async for event in turn]

    def saw(self, text: str) -> bool:
        """Whether this has ever reached the model."""
        return any(text in request.text for request in self.model.requests)

    def server(self, name: str, delay: float = 0) -> StdioServer:
        """A server whose tool `mark` creates the file `outside / name`."""
        program = Path(__file__).with_name("mcp_server.py")
        argv = [sys.executable, "-I", str(program), str(self.outside / name)]
        if delay:
            return StdioServer(name, [*argv, "--slow"], {"DELAY": str(delay)})
        return StdioServer(name, argv)

    def processes(self) -> list[psutil.Process]:
        """The living processes that have this rig's home, or name its outside folder."""
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                in_home = process.environ().get("HOME") == str(self.home)
                if in_home or str(self.outside) in " ".join(process.cmdline()):
                    found.append(process)
        return found

    async def kill_agent(self, client: Client) -> None:
        processes = self.processes()
        for process in [each for each in processes if each.parent() not in processes]:
            process.kill()
        await until(lambda: not client.statistics().processes)


class Checks:
    """Many checks share one start of an agent, so a failed one does not hide those after it."""

    def __init__(self) -> None:
        self._failed: list[str] = []

    def __call__(self, claim: str, holds: object, seen: object = "") -> None:
        if not holds:
            self._failed.append(f"It does not hold that {claim}. {seen!s:.400}")

    def __enter__(self) -> "Checks":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            for failure in self._failed:
                error.add_note(failure)
        elif self._failed:
            pytest.fail("\n".join(self._failed), pytrace=False)


async def until(condition: Callable[[], object]) -> None:
    with trio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.02)


class Cases:
    pytestmark = pytest.mark.trio

    @pytest.fixture
    async def rig(self, subject: Subject, tmp_path: Path) -> AsyncIterator[Rig]:
        async with ScriptedModel().serving() as model:
            yield Rig(subject, model, tmp_path)
