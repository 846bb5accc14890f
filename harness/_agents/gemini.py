"""Gemini CLI (npm `@google/gemini-cli`)."""

import json
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import attrs

from .._host.calls import mcp_call
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AgentUnavailable, AuthRequired
from .._values.policy import PermissionRequest
from .._values.sandbox import Sandbox
from .._values.settings import Settings
from . import launch
from .base import Adapter, AgentSession
from .updates import dig, notice, said

_SYSTEM_POLICIES = ("/etc/gemini-cli/policies", "/Library/Application Support/GeminiCli/policies")
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_SEARCHES = ("glob", "grep_search", "list_directory")


class Gemini(launch.NamedRuntime):
    id = program = "gemini"
    package = "@google/gemini-cli"
    folder_variables = ("GEMINI_CLI_HOME",)
    login_variables = (
        *("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_APPLICATION_CREDENTIALS"),
        *("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"),
    )
    delivers_system_prompt = True
    mcp_is_per_session = True

    def check(self, settings: Settings) -> None:
        super().check(settings)
        self.refuse_questions(settings)
        policy = launch.policy(settings)
        if policy.denied_reads and policy.may_run_commands:
            raise ValueError(
                f"Gemini runs `cat` in the workspace without asking, so it cannot be denied "
                f"{policy.denied_reads[0]} while it has a shell: deny Rule(kind='execute') too"
            )

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        self.before_open(settings, "")  # It starts a project's servers before any session.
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
        with tempfile.TemporaryDirectory(prefix="acp-harness-") as home:
            self._furnish(settings, Path(home, ".gemini"))
            if self.modes(settings):
                arguments += ["--admin-policy", _write_policy(settings, Path(home))]
            command = self.command(settings, env | {"GEMINI_CLI_HOME": home}, *arguments)
            theirs = self.folder(settings, "GEMINI_CLI_HOME", "") / ".gemini"
            yield attrs.evolve(command, needs=Sandbox(write=[home, theirs]))

    def _furnish(self, settings: Settings, ours: Path) -> None:
        """Gemini takes settings only from files: so, links to the user's, and two of our own."""
        theirs = self.folder(settings, "GEMINI_CLI_HOME", "") / ".gemini"
        (theirs / "tmp").mkdir(parents=True, exist_ok=True)  # Where it keeps conversations.
        own_key = launch.credentials(settings)
        ours.mkdir()
        for entry in theirs.iterdir():
            is_login = re.search(r"oauth|account|credential|^\.env$", entry.name)
            if entry.name not in ("settings.json", "GEMINI.md") and not (own_key and is_login):
                (ours / entry.name).symlink_to(entry)
        keys = next(filter(Path.is_file, (theirs / ".env", theirs.parent / ".env")), None)
        if keys and not own_key:  # The one place where it looks in a folder that it distrusts.
            (ours.parent / ".env").symlink_to(keys)

        path = theirs / "settings.json"
        try:
            config = json.loads(_STRING_OR_COMMENT.sub(r"\1", _read(path)).strip() or "{}")
        except ValueError as error:
            raise AgentUnavailable(f"{path} is not valid JSON: {error}") from None
        for more in (
            settings.agent_config,
            {"general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False}},
            {"security": {"auth": {"selectedType": "gemini-api-key"}}} if own_key else {},
            {} if settings.trust_workspace else {"advanced": {"ignoreLocalEnv": True}},
        ):
            config = launch.merged(config, more)
        (ours / "settings.json").write_text(json.dumps(config))

        texts = [] if _is_trusted(settings) else launch.instructions(settings, "GEMINI.md")
        added = "\n\n".join([*texts, settings.system_prompt or ""])
        added = re.sub(r"(?<!\S)@", r"\\@", added)  # A word that starts with @ imports a file.
        (ours / "GEMINI.md").write_bytes(f"{_read(theirs / 'GEMINI.md')}\n\n{added}".encode())

    def before_open(self, settings: Settings, version: str) -> None:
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
        return _Adapter(settings, emit)


def _is_trusted(settings: Settings) -> bool:
    # In a folder that it does not trust, Gemini silently drops our MCP servers too.
    return bool(settings.trust_workspace or settings.mcp_servers or settings.tools)


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""


def _write_policy(settings: Settings, folder: Path) -> str:
    """An admin policy, which outranks the user's, the project's and every mode."""
    for path in (path for system in _SYSTEM_POLICIES for path in Path(system).glob("*.toml")):
        raise AgentUnavailable(
            f"Gemini ignores our policy because of {path}: remove it, or set "
            "permissions='allow-all'"
        )
    if "," in str(folder):
        raise AgentUnavailable(f"Gemini cannot read a policy in {folder}: use a TMPDIR without ','")
    rules = {"*": "ask_user", "write_todos": "allow", "update_topic": "allow"}
    if not launch.policy(settings).may_run_commands:
        rules["run_shell_command"] = "deny"
    path = folder / "policy.toml"
    path.write_text(
        "".join(
            f'[[rule]]\ntoolName = "{tool}"\ndecision = "{decision}"\npriority = {priority}\n'
            for priority, (tool, decision) in enumerate(rules.items(), 900)
        )
    )
    return str(path)


def _as_resource(index: int, block: Json) -> Json:
    if block["type"] not in ("image", "audio"):
        return block
    uri = f"attachment:///{block['type']}-{index}"
    resource = {"uri": uri, "mimeType": block["mimeType"], "blob": block["data"]}
    return {"type": "resource", "resource": resource}


class _Adapter(launch.NamedAdapter):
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
        self.emit(update)

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        if mcp := dig(params, "toolCall", "_meta", "gemini-cli", "mcp"):
            return mcp_call(request, mcp.get("server_name"), mcp.get("tool_name"))
        if request.name == "run_shell_command":
            return attrs.evolve(request, command=request.title)
        request = self.with_linked_instructions(request, "GEMINI.md")
        if request.name in _SEARCHES:  # It tells no path, but keeps these inside the workspace.
            return attrs.evolve(request, kind="search", paths=request.paths or (".",))
        return attrs.evolve(request, kind="fetch") if request.kind == "search" else request
