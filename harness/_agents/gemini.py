"""Gemini CLI (npm `@google/gemini-cli`)."""

import fnmatch
import glob
import json
import os
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import attrs
import trio

from .._host.calls import mcp_call
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AgentUnavailable, AuthRequired
from .._values.policy import PermissionRequest
from .._values.settings import Settings
from . import gemini_home, gemini_store, launch, logins, stand_in
from .base import Adapter, AgentSession
from .discreet import DiscreetAdapter
from .gemini_home import UserFolder
from .named_stores import own_store
from .updates import dig, notice, said

_SEARCHES = ("glob", "grep_search", "list_directory")
_KEYS = ("GEMINI_API_KEY", "GEMINI_CLI_CUSTOM_HEADERS")
_ACCOUNT = logins.Login(
    ("GOOGLE_CLOUD_PROJECT*", "GOOGLE_CLOUD_LOCATION", "CODE_ASSIST_*", "GEMINI_CLI_CUSTOM_HEADERS")
)


class Gemini(launch.NamedRuntime):
    id = program = "gemini"
    package = "@google/gemini-cli"
    least_version = tested_version = "0.72.0"
    folder_variables = ("GEMINI_CLI_HOME",)
    delivers_system_prompt = True
    mcp_is_per_session = True

    def check(self, settings: Settings) -> None:
        super().check(settings)
        self.refuse_questions(settings)

    def logins(self, settings: Settings) -> Sequence[logins.Login]:
        in_cloud = self._way_in(settings) in ("vertex-ai", "compute-default-credentials")
        return (logins.GEMINI, _ACCOUNT, *([logins.VERTEX] if in_cloud else []))

    def environment(self, settings: Settings) -> dict[str, str]:
        # From its `.env`, in a folder that it distrusts, it would take a key and not its address.
        saved = {} if launch.credentials(settings) else self._user(settings).variables()
        patterns = [pattern for login in self.logins(settings) for pattern in login.variables]
        names = [name for pattern in patterns for name in fnmatch.filter(saved, pattern)]
        return {name: saved[name] for name in names} | super().environment(settings)

    def _user(self, settings: Settings) -> UserFolder:
        env = {**os.environ, **settings.env}
        home = env.get("GEMINI_CLI_HOME") or env.get("HOME") or Path.home()
        return UserFolder(settings.workspace / home / ".gemini", own_store(settings))

    def shared_store(self, settings: Settings) -> list[Path]:
        return [self._user(settings).path / name for name in gemini_home.WITH_TEXT]

    async def move_to_own_store(
        self, settings: Settings, own: Settings, id: str, birthmark: str | None
    ) -> str:
        folders = self._user(settings).store, self._user(own).store
        await trio.to_thread.run_sync(gemini_store.move, folders[0], folders[1], id)
        return id

    def _way_in(self, settings: Settings) -> str | None:
        if launch.credentials(settings):
            return "gemini-api-key"
        user = self._user(settings)
        config = launch.merged(user.config(), settings.agent_config)
        # Over ACP it overlooks this switch, and would send a key for Vertex elsewhere.
        vertex = {**user.variables(), **os.environ, **settings.env}.get("GOOGLE_GENAI_USE_VERTEXAI")
        chosen: str | None = dig(config, "security", "auth", "selectedType")
        return chosen or ("vertex-ai" if vertex == "true" else None)

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        self._check_workspace(settings)  # It starts a project's servers before any session.
        env = self.environment(settings) | {
            "NO_BROWSER": "1",
            "GEMINI_CLI_NO_RELAUNCH": "1",
            "GEMINI_CLI_TRUST_WORKSPACE": json.dumps(_is_trusted(settings)),
        }
        arguments = ["--acp", "--approval-mode", "default"]
        if given := launch.credentials(settings):
            env["GEMINI_API_KEY"] = given.api_key or launch.NO_KEY
            env["GEMINI_CLI_CUSTOM_HEADERS"] = ",".join(map(":".join, given.headers.items()))
            if given.base_url:
                env["GOOGLE_GEMINI_BASE_URL"] = launch.without_version(given.base_url)
                arguments.append(f"--model={settings.model}")
        user = self._user(settings)
        with tempfile.TemporaryDirectory(prefix="acp-harness-") as folder:
            home, fixed = Path(folder).resolve() / "home", Path(folder).resolve() / "fixed"
            read = user.lend(home, with_login=not given)
            secrets = self._furnish(settings, user, home / ".gemini")
            (programs := fixed / "programs").mkdir(parents=True)
            path = env.get("PATH", os.defpath)
            gemini_home.write_shell(programs, path, [*_KEYS, *self.keys(settings), *secrets])
            if self.modes(settings):
                arguments += ["--admin-policy", str(gemini_home.write_policy(settings, fixed))]
                gemini_home.write_searches(settings, user, programs, path)
            env = launch.first_on_path(programs, env | secrets | {"GEMINI_CLI_HOME": str(home)})
            read += [fixed, *stand_in.python_needs("gemini_search.py")]
            tokens = [] if given else user.logins()
            write = [home, user.store, *(user.path / name for name in tokens)]
            needs = self.needs(settings, read=filter(Path.exists, read), write=write)
            async with stand_in.carrying_back(user.path, home / ".gemini", tokens):
                yield attrs.evolve(self.command(settings, env, *arguments), needs=needs)

    def _furnish(self, settings: Settings, user: UserFolder, ours: Path) -> dict[str, str]:
        """Write its settings and instructions. Returns the variables that those refer to."""
        config, secrets = gemini_home.without_secrets(
            launch.merged(user.config(), settings.agent_config)
        )
        way_in = self._way_in(settings)
        for more in (
            {"general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False}},
            {"security": {"auth": {"selectedType": way_in}}} if way_in else {},
            {"tools": {"useRipgrep": False}} if self.modes(settings) else {},
            {} if settings.trust_workspace else {"advanced": {"ignoreLocalEnv": True}},
        ):
            config = launch.merged(config, more)
        stand_in.replace(ours / "settings.json", json.dumps(config).encode())

        texts = [] if _is_trusted(settings) else launch.instructions(settings, "GEMINI.md")
        added = "\n\n".join([*texts, settings.system_prompt or ""])
        added = re.sub(r"(?<!\S)@", r"\\@", added)  # A word that starts with @ imports a file.
        stand_in.replace(ours / "GEMINI.md", f"{user.instructions()}\n\n{added}".encode())
        return secrets

    def before_open(self, settings: Settings, version: str) -> None:
        super().before_open(settings, version)
        self._check_workspace(settings)

    def _check_workspace(self, settings: Settings) -> None:
        if _is_trusted(settings) and not settings.trust_workspace:
            names = ("settings.json", ".env", "policies", "agents", "extensions")
            found = [settings.workspace / ".gemini" / name for name in names]
            found += [folder / ".gemini/.env" for folder in launch.project_folders(settings)]
            self.refuse_workspace_code(filter(Path.exists, found), "do without MCP servers, ")
            checked = launch.instruction_files(settings, "GEMINI.md")
            for path in (folder / "GEMINI.md" for folder in launch.project_folders(settings)):
                if path.is_file() and path not in checked:
                    raise AgentUnavailable(
                        f"{path} links out of the project: remove it, or set trust_workspace=True"
                    )

    def explain(self, error: AgentError) -> AgentError:
        refused = "API_KEY_INVALID" in str(error)  # Google's status for it is 400.
        return AuthRequired(str(error), error.code, error.data) if refused else error

    async def is_gone(self, error: AgentError, session: AgentSession, params: Json) -> bool:
        details = str(dig(error.data, "details"))
        return details.startswith(("Invalid session identifier", "No previous sessions found"))

    def provider(self, settings: Settings) -> str | None:
        return None if launch.has_endpoint(settings) else "google"

    def modes(self, settings: Settings) -> Sequence[str]:
        everything = launch.policy(settings).allows_everything
        return () if everything else ("default", "autoEdit", "yolo", "plan")

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter:
        return _Adapter(settings, emit, self, self._user(settings))


def _is_trusted(settings: Settings) -> bool:
    # In a folder that it does not trust, Gemini silently drops our MCP servers too.
    return bool(settings.trust_workspace or settings.mcp_servers or settings.tools)


def _as_resource(index: int, block: Json) -> Json:
    if block["type"] not in ("image", "audio"):
        return block
    uri = f"attachment:///{block['type']}-{index}"
    resource = {"uri": uri, "mimeType": block["mimeType"], "blob": block["data"]}
    return {"type": "resource", "resource": resource}


def _folder_of_command(params: Json, workspace: Path) -> str | None:
    """It is told only in prose, `[in FOLDER] (description)`. None if that has two readings."""
    text = str(dig(params, "toolCall", "content", 0, "content", "text"))
    if not text.startswith("[in "):
        return str(workspace) if text.startswith("[current working directory ") else None
    readings = {text[len("[in ") : end.start()] for end in re.finditer(r"\]( |$)", text)}
    folders = [str(workspace / each) for each in readings if os.path.isdir(workspace / each)]
    return os.path.normpath(folders[0]) if len(folders) == 1 else None


class _Adapter(DiscreetAdapter):
    def __init__(
        self, settings: Settings, emit: Callable[[Json], None], runtime: Gemini, user: UserFolder
    ) -> None:
        super().__init__(settings, emit, runtime)
        self._user = user

    def prompt(self, blocks: list[Json]) -> list[Json]:
        blocks = super().prompt(blocks)
        # Beside a resource or a link, Gemini would drop images and audio.
        if any(block["type"].startswith("resource") for block in blocks):
            return [_as_resource(index, block) for index, block in enumerate(blocks)]
        return blocks

    def update(self, update: Json) -> None:
        kind, text = update.get("sessionUpdate"), dig(update, "content", "text")
        if mode := re.fullmatch(r"\[MODE_UPDATE\] (\w+)", said(update)):
            update = {"sessionUpdate": "current_mode_update", "currentModeId": mode[1]}
        elif kind == "agent_thought_chunk" and re.match(r"\s*\[Retry \d+/\d+\]", text or ""):
            update = notice(text)
        elif kind == "user_message_chunk":
            if str(text).startswith(("<session_context>", "[Function Response:")):
                return
        elif id := update.get("toolCallId"):
            update.setdefault("name", id.partition("__")[0])
        super().update(update)

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        request = self.without_outside_text(request)
        if mcp := dig(params, "toolCall", "_meta", "gemini-cli", "mcp"):
            return mcp_call(request, mcp.get("server_name"), mcp.get("tool_name"))
        if request.name == "run_shell_command":
            folder = _folder_of_command(params, self.settings.workspace)
            return attrs.evolve(request, command=request.title, cwd=folder or "/")
        if request.name == "read_file" and await self._reads_its_own(request, params["sessionId"]):
            return None
        policy = launch.policy(self.settings)
        is_open = not (policy.denied_reads or any(rule.tool for rule in policy.deny))
        if request.name == "grep_search" and policy.guards_paths and is_open:
            return None  # `gemini_search.py` lets it show only what any preset allows.
        request = self.with_linked_instructions(request, "GEMINI.md")
        if request.name in _SEARCHES:  # It tells no path. Our policy keeps it in the workspace.
            return attrs.evolve(request, kind="search", paths=request.paths or (".",))
        return attrs.evolve(request, kind="fetch") if request.kind == "search" else request

    async def _reads_its_own(self, request: PermissionRequest, session_id: str) -> bool:
        """Whether it reads a part of the user's skills, or a result that this session saved."""
        if all(Path(path).is_relative_to(self.settings.workspace) for path in request.paths):
            return False
        saved = self._user.store.glob(f"*/tool-outputs/session-{glob.escape(session_id)}")
        own = (Path(os.path.realpath(self.settings.workspace / path)) for path in request.paths)
        # Not by the judge, to whom a principal's store is part of our own state.
        return {path.parent for path in own} <= {*map(Path.resolve, saved)} or (
            await stand_in.only_reads(self.settings, request, self._user.skills)
        )

    async def refused(self, request: PermissionRequest) -> Json:
        # Its model hears no reason for a rejection or an error, but an unknown option is quoted.
        return {"outcome": {"outcome": "selected", "optionId": launch.refusal(request)}}
