"""`acp-harness doctor`: tries each agent, and says how far it gets."""

import argparse
import contextlib
import tempfile

import attrs
import trio

from .. import (
    AGENTS,
    Agent,
    AuthRequired,
    Client,
    HarnessError,
    Operation,
    Pool,
    Settings,
    describe_sandbox,
    open_client,
)
from . import arguments
from .status import Status
from .text import BOLD, GREEN, RED, printable, styled

_SESSION = "doctor"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-prompt", action="store_true", help="spend no tokens, and leave the login unproved"
    )
    arguments.add_agent(parser)
    arguments.add_turn_settings(parser)


async def run(args: argparse.Namespace) -> int:
    # In an empty folder, since checking on an agent is no reason to show it a project.
    with tempfile.TemporaryDirectory(prefix="acp-harness-") as empty:
        loaded = arguments.load(args, need_agent=False, workspace=empty, timeout=60)
        agents, settings = {}, loaded.settings
        if loaded.agent:
            agents[loaded.agent] = settings
            # Its model and provider are its own. The others are tried as they are installed.
            settings = Settings(
                workspace=empty,
                timeout=settings.timeout,
                env=settings.env,
                sandbox=settings.sandbox,
            )
        elif settings.executable:
            raise ValueError("an executable needs the name of its agent: add --agent")
        if not (loaded.agent and (args.agent or args.command or args.config)):
            agents |= {name: settings for name in AGENTS if name not in agents}
        checkups = [_Checkup(*each, prompt=not args.no_prompt) for each in agents.items()]
        async with trio.open_nursery() as nursery:
            for checkup in checkups:
                nursery.start_soon(checkup.run)
    print("\n\n".join(map(str, checkups)))
    return Status.OK if any(checkup.works for checkup in checkups) else Status.ERROR


class _Checkup:
    def __init__(self, agent: Agent, settings: Settings, *, prompt: bool) -> None:
        self.works = False
        self._agent = agent
        self._name = agent if isinstance(agent, str) else "the command"
        self._settings = attrs.evolve(settings, state_dir=None, pool=Pool())
        self._prompt = prompt
        self._findings: dict[str, str] = {"sandbox": describe_sandbox(settings)}

    def __str__(self) -> str:
        verdict = styled("ok", GREEN) if self.works else styled("not working", RED)
        lines = [f"{styled(printable(self._name), BOLD)}: {verdict}"]
        for label, finding in self._findings.items():
            lines.append(f"  {label:<12}" + printable(finding).replace("\n", "\n" + " " * 14))
        return "\n".join(lines)

    async def run(self) -> None:
        try:
            async with open_client(self._agent, self._settings) as client:
                self._name = client.runtime_id
                try:
                    await self._examine(client)
                finally:
                    if notices := client.notices():
                        self._findings["notices"] = "\n".join(notice.text for notice in notices)
        except (HarnessError, ValueError) as error:
            self._findings[self._stage(error)] = f"no: {error}"
        else:
            self.works = True

    def _stage(self, error: Exception) -> str:
        if isinstance(error, AuthRequired):
            return "signed in"
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        if isinstance(root, FileNotFoundError):
            return "installed"
        return "answers" if "starts" in self._findings else "starts"

    async def _examine(self, client: Client) -> None:
        found, sessions = self._findings, client.sessions
        info = await client.harness_info()
        found["installed"] = f"yes: {info.name} {info.version}" if info else "yes"
        found["starts"] = f"yes: ACP version {await client.protocol_version()}"
        operations = [each.name.lower() for each in Operation if await sessions.supports(each)]
        found["sessions"] = ", ".join(operations) or "no operations"
        session = await client.open_session(_SESSION)
        for option in ("model", "mode"):
            offered = session.configuration.offered.get(option, ())
            found[f"{option}s"] = _choices(offered, session.configuration.applied(option))
        try:
            if self._prompt:  # Most agents try their login only when they call the model.
                await client.prompt("Reply with the one word OK.").session(_SESSION).call()
            found["signed in"] = "yes" if self._prompt else "unknown without a prompt"
        finally:
            with contextlib.suppress(HarnessError):  # Not every agent can delete.
                await sessions.delete(session.id)


def _choices(offered: tuple[str, ...], current: str | None) -> str:
    others = [value for value in offered if value != current]
    return ", ".join([f"{current} (current)", *others] if current else others) or "none offered"
