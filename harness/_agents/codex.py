"""Codex, through npm `@agentclientprotocol/codex-acp`."""

import json
import re
import tomllib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import attrs

from .._acp.rpc import NOT_FOUND
from .._host.calls import mcp_call, server_names
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AgentUnavailable, HarnessError
from .._values.policy import PermissionRequest, Rule
from .._values.sandbox import Sandbox
from .._values.servers import HttpServer
from .._values.settings import Settings
from . import launch
from .base import Adapter, AgentSession
from .updates import dig, notice, said, text_content

_ENDPOINT = "acp_harness"
_KEY_VARIABLE = "ACP_HARNESS_API_KEY"
_OUTPUT_CHARS = 1024 * 1024
_RULE = re.compile(r"prefix_rule\s*\(")
_STRICT_RULE = re.compile(r"""decision\s*=\s*["'](prompt|forbidden)["']""")


class Codex(launch.NamedRuntime):
    id = "codex"
    program = "codex-acp"
    package = "@agentclientprotocol/codex-acp"
    folder_variables = ("CODEX_HOME",)
    login_variables = ("CODEX_API_KEY", "OPENAI_API_KEY")
    mcp_is_per_session = True
    message_ids_are_unique = False
    session_variable = "CODEX_THREAD_ID"

    def check(self, settings: Settings) -> None:
        super().check(settings)
        given = launch.credentials(settings)
        if given and not given.base_url and given.id not in (None, "openai"):
            raise ValueError(f"Codex needs the base_url of {given.id!r} along with its key")
        policy = launch.policy(settings)
        for rule in policy.denied_reads:
            raise ValueError(
                f"Codex reads files without asking, so it cannot be denied {rule}: give the "
                "rule kind='edit', or keep the files where Codex cannot see them"
            )
        for server in settings.mcp_servers:
            allowed = policy.allows_everything or (
                Rule(server=server.name) in policy.allow
                and not any(rule.tool or rule.server == server.name for rule in policy.deny)
            )
            if settings.mcp_auth and isinstance(server, HttpServer) and not allowed:
                raise ValueError(
                    f"with mcp_auth, Codex calls the tools that {server.name!r} marks read-only "
                    f"without asking: allow all of it with Rule(server={server.name!r})"
                )

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        env = self.environment(settings) | {"NO_BROWSER": "1"}
        env["INITIAL_AGENT_MODE"] = "read-only" if self.modes(settings) else "agent-full-access"
        config: Json = {
            "check_for_update_on_startup": False,
            "tools": {"update_plan": {"enabled": True}},
            "features": {"default_mode_request_user_input": bool(settings.on_question)},
            "mcp_optional_startup_grace_ms": 30_000,  # So that the first turn has their tools.
            "thread_unload_delay_secs": 0,  # Or a closed session stays locked against others.
            "shell_environment_policy": {"set": {_KEY_VARIABLE: "", "CODEX_CONFIG": ""}},
        }
        if self.modes(settings):
            config["web_search"] = "disabled"  # The provider runs it, unasked.
        config = launch.merged(config, settings.agent_config)
        config = launch.merged(config, {"mcp_servers": self._servers(settings)})
        if not settings.trust_workspace:
            folders = map(str, launch.project_folders(settings))
            config["projects"] = dict.fromkeys(folders, {"trust_level": "untrusted"})  # noqa: RUF024
        if launch.has_endpoint(settings):
            config["model"] = settings.model
        if given := launch.credentials(settings):
            env |= {"MODEL_PROVIDER": _ENDPOINT, _KEY_VARIABLE: given.api_key or launch.NO_KEY}
            endpoint = {
                "name": "endpoint",
                "base_url": given.base_url or "https://api.openai.com/v1",
                "wire_api": "responses",
                "env_key": _KEY_VARIABLE,
                "http_headers": dict(given.headers),
                # These retry a 401 too. A server error has retries of its own within each.
                "stream_max_retries": 2,
            }
            config = launch.merged({"model_providers": {_ENDPOINT: endpoint}}, config)
        elif provider := self.provider(settings):
            env["MODEL_PROVIDER"] = provider
        command = self.command(settings, env | {"CODEX_CONFIG": json.dumps(config)})
        home = self.folder(settings, "CODEX_HOME", ".codex")
        yield attrs.evolve(command, needs=Sandbox(write=[home]))

    def _servers(self, settings: Settings) -> Json:
        """Codex skips asking about a tool that calls itself read-only, unless told otherwise."""
        servers: Json = {}
        for path in filter(Path.is_file, (f / "config.toml" for f in self._folders(settings))):
            try:
                names = tomllib.loads(path.read_text("utf-8-sig")).get("mcp_servers", {})
            except ValueError as error:
                raise AgentUnavailable(f"{path} is not valid TOML: {error}") from None
            for name in set(names) & set(server_names(settings)):
                raise AgentUnavailable(f"{path} has an MCP server {name!r} too: rename one of them")
            for name, server in names.items():
                per_tool = {tool: {"approval_mode": "prompt"} for tool in server.get("tools", ())}
                servers[name] = {"tools": per_tool}
        for each in settings.mcp_servers:
            if not isinstance(each, HttpServer):
                program, *arguments = each.command
                servers[each.name] = {"command": program, "args": arguments, "env": dict(each.env)}
            elif not settings.mcp_auth:  # With that, its address is not known before its session.
                servers[each.name] = {"url": each.url, "http_headers": dict(each.headers)}
        asking = {"default_tools_approval_mode": "prompt"}
        return {name: each | asking for name, each in servers.items() if self.modes(settings)}

    def _folders(self, settings: Settings) -> list[Path]:
        projects = launch.project_folders(settings) if settings.trust_workspace else []
        home = self.folder(settings, "CODEX_HOME", ".codex")
        return [home, *(folder / ".codex" for folder in projects)]

    def before_open(self, settings: Settings, version: str) -> None:
        if not self.modes(settings):
            return
        files = [path for each in self._folders(settings) for path in each.glob("rules/*.rules")]
        for path in files:
            text = re.sub(r"(?m)^\s*#.*", "", path.read_text(errors="replace"))
            for rule in _RULE.split(text)[1:]:
                if not _STRICT_RULE.search(rule):  # A rule with no decision allows.
                    raise AgentUnavailable(
                        f"{path} lets Codex run commands unasked, outside its sandbox "
                        f"({' '.join(rule.split()):.80}): remove its allow rules, point CODEX_HOME "
                        "elsewhere in `env`, or set permissions='allow-all'"
                    )

    def session_params(self, settings: Settings, params: Json) -> Json:
        if settings.trust_workspace:
            return params
        texts = launch.instructions(settings, "AGENTS.override.md", "AGENTS.md")
        return launch.with_instructions(params, texts)

    def is_transient(self, error: HarnessError) -> bool:
        return "in use by another Codex client" in str(error)

    async def is_gone(self, error: AgentError, session: AgentSession, params: Json) -> bool:
        # Deleting a conversation archives it.
        details = str(dig(error.data, "details"))
        return error.code == NOT_FOUND or bool(re.search("no rollout found|is archived", details))

    def needs_relaunch_for_model(self, settings: Settings) -> bool:
        return launch.has_endpoint(settings)

    def provider(self, settings: Settings) -> str | None:
        return settings.provider.id if settings.provider else None

    def modes(self, settings: Settings) -> Sequence[str]:
        # In any other, commands write to the workspace and to /tmp without asking.
        return () if launch.policy(settings).allows_everything else ("read-only",)

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter:
        return _Adapter(settings, emit)


class _Adapter(launch.NamedAdapter):
    def __init__(self, settings: Settings, emit: Callable[[Json], None]) -> None:
        super().__init__(settings, emit)
        self._failure: str | None = None
        self._outputs: dict[str, str] = {}
        self._mcp_calls: dict[str, Json] = {}

    def prompt(self, blocks: list[Json]) -> list[Json]:
        self._failure = None
        self._outputs.clear()
        self._mcp_calls.clear()
        return super().prompt(blocks)

    def update(self, update: Json) -> None:
        if (text := said(update)) and self._failure is not None and "messageId" not in update:
            self._failure += text
        elif id := update.get("toolCallId"):
            self._tool_call(id, update)
        else:
            if dig(update, "_meta", "codex", "threadStatus", "type") == "systemError":
                self._failure = ""  # The reason follows as text, and then `end_turn`.
            if error := dig(update, "_meta", "codex", "error"):
                self.emit(notice(str(error.get("additionalDetails") or error.get("message"))))
            self.emit(update)

    def _tool_call(self, id: str, update: Json) -> None:
        if id.startswith("mcp_startup."):
            if reason := dig(update, "content", 0, "content", "text"):
                self.emit(notice(reason))
            return
        if dig(update, "_meta", "is_mcp_tool_call") and dig(update, "rawInput", "tool"):
            self._mcp_calls[id] = update["rawInput"]
            update["name"] = update["rawInput"]["tool"]
        elif update.get("sessionUpdate") == "tool_call":
            self._mcp_calls.pop(id, None)  # Some endpoints give every call the same id.
        if isinstance(result := dig(update, "rawOutput", "result", "content"), list):
            update.setdefault("content", [{"type": "content", "content": each} for each in result])
        if data := dig(update, "_meta", "terminal_output_delta", "data"):
            self._outputs[id] = (self._outputs.get(id, "") + data)[-_OUTPUT_CHARS:]
        if update.get("status") in ("completed", "failed") and id in self._outputs:
            update["content"] = text_content(self._outputs.pop(id))
        self.emit(update)

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        if call := self._mcp_calls.pop(request.tool_call_id, None):
            request = attrs.evolve(request, input=call.get("arguments"))
            return mcp_call(request, call.get("server"), call["tool"])
        return request

    def answer(self, reply: Json | HarnessError) -> Json | HarnessError:
        if self._failure is None or isinstance(reply, HarnessError):
            return reply
        if "reason: max_output_tokens" in self._failure:
            return reply | {"stopReason": "max_tokens"}
        return AgentError(self._failure.strip() or "the model failed")
