"""What the runtimes of the named agents share."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs

from .._host.environment import environment, is_provider_key
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentUnavailable, UnsupportedOperation
from .._values.policy import PermissionRequest, Policy
from .._values.provider import Provider
from .._values.sandbox import Sandbox
from .._values.settings import Settings
from .base import Adapter, AgentSession
from .logins import Login, inherited, named_files
from .named_stores import KnownStore
from .updates import notice
from .versions import Releases

NO_KEY = "none"
"""Stands in for a key that was not given, so that the agent does not fall back on a login."""

_XDG = {"config": ".config", "data": ".local/share", "state": ".local/state", "cache": ".cache"}
_INSTRUCTION_CHARS = 64 * 1024
_COMMAND = re.compile(r"[\s\ufeff]*[/$]")


class NamedRuntime(KnownStore):
    program: ClassVar[str]
    package: ClassVar[str]
    least_version: ClassVar[str]  # An older one is refused by `before_open`.
    tested_version: ClassVar[str]  # A newer one gets a notice from `NamedAdapter.set_up`.
    folder_variables: ClassVar[tuple[str, ...]]  # Inherited: where the user keeps its config.
    login_variables: ClassVar[tuple[str, ...]] = ()  # Its own, inherited along with `logins`.

    def logins(self, settings: Settings) -> Sequence[Login]:
        """The providers whose variables it inherits, unless we bring credentials."""
        return ()

    def releases(self, version: str) -> Releases:
        return Releases(self.package, self.least_version, self.tested_version)

    def before_open(self, settings: Settings, version: str) -> None:
        self.releases(version).refuse_older(self.id, version)

    def check(self, settings: Settings) -> None:
        if settings.agent_workspace:
            raise ValueError(
                f"{self.id} is started here, on local files: for an agent that runs elsewhere, "
                "give its command as a list along with agent_workspace"
            )
        if settings.provider and settings.provider.base_url and not settings.model:
            raise ValueError("an endpoint of your own has no default model: set `model` as well")

    def match_option(
        self, settings: Settings, option: str, requested: str, offered: Mapping[str, str]
    ) -> str | None:
        if option == "model" and has_endpoint(settings):
            return requested  # The agent's catalogue says nothing of this endpoint.
        return super().match_option(settings, option, requested, offered)

    def environment(self, settings: Settings) -> dict[str, str]:
        return environment(settings, (*self.folder_variables, *self._login_names(settings)))

    def _login_names(self, settings: Settings) -> list[str]:
        if credentials(settings):
            return []
        return [*self.login_variables, *inherited(self.logins(settings))]

    def keys(self, settings: Settings) -> list[str]:
        """The variables of `environment` that the agent's commands must not have."""
        if credentials(settings):
            return []  # None is inherited, and one in `env` is meant for something else.
        of_login = set(self._login_names(settings)) - set(settings.env)
        return [n for n in self.environment(settings) if n in of_login or is_provider_key(n)]

    def needs(
        self, settings: Settings, *, read: Iterable[Path] = (), write: Iterable[Path] = ()
    ) -> Sandbox:
        """For `Command.needs`: these paths, and the files of the logins that it inherits."""
        logins = () if credentials(settings) else self.logins(settings)
        home = self.folder(settings, "HOME", "")
        tokens = [home / name for login in logins for name in login.in_home]
        return Sandbox(
            read=[*read, *named_files(logins, self.environment(settings))],
            write=[*write, *filter(os.path.exists, tokens)],
        )

    def find(self, settings: Settings, env: Mapping[str, str]) -> str | None:
        wanted = os.path.expanduser(settings.executable or self.program)
        return shutil.which(wanted, path=env.get("PATH"))

    def command(self, settings: Settings, env: Mapping[str, str], *arguments: str) -> Command:
        if (found := self.find(settings, env)) is None:
            wanted = os.fspath(settings.executable or self.program)
            raise AgentUnavailable(
                f"{wanted!r} was not found: install it with `npm install -g {self.package}`, or "
                "give its path as the `executable` setting"
            ) from FileNotFoundError(wanted)
        return Command([os.path.abspath(found), *arguments], env, settings.workspace)

    def folder(self, settings: Settings, variable: str, in_home: str) -> Path:
        """The folder that a variable names for the agent, or else its usual place."""
        env = environment(settings, self.folder_variables)
        return Path(env.get(variable) or Path(env.get("HOME") or Path.home(), in_home))

    def xdg_folder(self, settings: Settings, kind: str) -> Path:
        """The agent's own folder for its "config", "data", "state" or "cache"."""
        return self.folder(settings, f"XDG_{kind.upper()}_HOME", _XDG[kind]) / self.id

    def refuse_questions(self, settings: Settings) -> None:
        if settings.on_question:
            method = "elicitation/create"
            raise UnsupportedOperation(
                f"this {self.id} never sends {method}: leave out `on_question`", method
            )

    def refuse_workspace_code(self, found: Iterable[Path], unless: str = "") -> None:
        for path in found:
            raise AgentUnavailable(
                f"{self.id} would run what {path} holds, and cannot be told not to: remove it, "
                f"{unless}or set trust_workspace=True"
            )


class NamedAdapter(Adapter):
    def __init__(
        self, settings: Settings, emit: Callable[[Json], None], runtime: NamedRuntime
    ) -> None:
        super().__init__(emit)
        self.settings = settings
        self._runtime = runtime

    async def set_up(self, session: AgentSession, params: Json) -> None:
        runtime, version = self._runtime, session.version
        if warning := runtime.releases(version).warning(runtime.id, version):
            self.emit(notice(warning))

    def prompt(self, blocks: list[Json]) -> list[Json]:
        """A slash command could log out, write a file or change the mode, all without asking."""
        first = next((block for block in blocks if block.get("text", "").strip()), {})
        if policy(self.settings).allows_everything or not _COMMAND.match(first.get("text", "")):
            return blocks
        hidden = first | {"text": "\N{ZERO WIDTH SPACE}" + first["text"]}
        return [hidden if block is first else block for block in blocks]

    def with_linked_instructions(
        self, request: PermissionRequest, *names: str
    ) -> PermissionRequest:
        """The agent reads the instruction files above a path along with it, links included."""
        workspace = self.settings.workspace
        links: list[str] = []
        for path in () if self.settings.trust_workspace else request.paths:
            for folder in (workspace / path / "_").parents:
                if workspace in folder.parents:
                    links += filter(os.path.islink, (os.path.join(folder, name) for name in names))
        outside = [
            link for link in links if not Path(os.path.realpath(link)).is_relative_to(workspace)
        ]
        return attrs.evolve(request, paths=(*request.paths, *outside))


def refusal(request: PermissionRequest) -> str:
    """What the model is told of a refused request."""
    return (
        f"The client's permission policy refused this: {request.reason.rstrip('.')}. "
        "Go on with the task in a way that the policy allows, or say what you could not do."
    )


def first_on_path(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    return {**env, "PATH": f"{folder}{os.pathsep}{env.get('PATH', os.defpath)}"}


def text_of(path: Path) -> str:
    """A config file's text, or "" if there is none."""
    return path.read_text("utf-8-sig", errors="replace") if os.path.isfile(path) else ""


def files_named(names: Iterable[str], home: Path, folder: Path) -> list[Path]:
    """Those of these words from a user's config that are the paths of files."""
    paths = (folder / re.sub(r"^(~|\$HOME)(?=/)", lambda _: str(home), name) for name in names)
    return list(filter(os.path.isfile, paths))


def without_variables(params: Json, names: Iterable[str]) -> Json:
    """A session's parameters, in which no MCP server inherits these variables from the agent."""
    blank = {name: {"name": name, "value": ""} for name in names}
    servers = [
        each | {"env": [*(blank | {pair["name"]: pair for pair in each["env"]}).values()]}
        if "command" in each
        else each
        for each in params["mcpServers"]
    ]
    return params | {"mcpServers": servers}


def credentials(settings: Settings) -> Provider | None:
    """The provider, if it takes the place of the user's login."""
    given = settings.provider
    return given if given and (given.base_url or given.api_key or given.headers) else None


def has_endpoint(settings: Settings) -> bool:
    return bool(settings.provider and settings.provider.base_url)


def without_version(base_url: str) -> str:
    """For an agent that adds the API's version to the URL itself."""
    return base_url.rstrip("/").removesuffix("/v1").removesuffix("/v1beta")


def policy(settings: Settings) -> Policy:
    return Policy.of(settings.permissions)


def project_folders(settings: Settings) -> list[Path]:
    """The workspace and its parents up to the root of its repository, outermost first."""
    folders = [settings.workspace, *settings.workspace.parents]
    depth = next((n for n, folder in enumerate(folders) if os.path.exists(folder / ".git")), 0)
    return folders[depth::-1]


def instruction_files(settings: Settings, *names: str) -> list[Path]:
    """In each project folder, the first of these files. One that links out of it does not count."""
    folders = project_folders(settings)
    found = (next(filter(os.path.isfile, map(each.joinpath, names)), None) for each in folders)
    return [path for path in found if path and path.resolve().is_relative_to(folders[0])]


def instructions(settings: Settings, *names: str) -> list[str]:
    """For an agent that skips its instruction files in a workspace that it does not trust."""
    texts = []
    for path in instruction_files(settings, *names):
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            texts.append(f"Project instructions from {path}:\n\n{file.read(_INSTRUCTION_CHARS)}")
    return texts


def with_instructions(params: Json, texts: list[str]) -> Json:
    """A session's parameters, with these texts ahead of any `system_prompt`."""
    if not texts:
        return params
    given = params.get("systemPrompt", {}).get("content", [])
    content = [{"type": "text", "text": text} for text in texts] + given
    return params | {"systemPrompt": {"mode": "append", "content": content}}


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Json:
    result = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result
