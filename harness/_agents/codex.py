"""Codex, through npm `@agentclientprotocol/codex-acp`."""

import json
import re
import shlex
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

import attrs
import trio

from .. import _sandbox
from .._acp.rpc import NOT_FOUND
from .._host.calls import mcp_call, server_names
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AgentUnavailable, HarnessError
from .._values.policy import PermissionRequest
from .._values.settings import Settings
from . import codex_home, codex_limits, codex_store, launch, logins, stand_in
from .base import Adapter, AgentSession
from .codex_home import UserFolder
from .discreet import DiscreetAdapter
from .named_stores import own_store
from .updates import dig, notice, said, text_content

_ENDPOINT = "acp_harness"
_KEY_VARIABLE = "ACP_HARNESS_API_KEY"
_OUTPUT_CHARS = 1024 * 1024
_STILL_CLOSING = re.compile("in use by another Codex client|is closing; retry|failed to archive")
_DEFAULTS: Json = {
    "check_for_update_on_startup": False,
    "agents": {"enabled": False},  # These and goals go on calling the model after their turn.
    "features": {"goals": False, "shell_snapshot": False},  # A snapshot holds every key.
}


class Codex(launch.NamedRuntime):
    id = "codex"
    program = "codex-acp"
    package = "@agentclientprotocol/codex-acp"
    least_version = tested_version = "2.14.1"
    folder_variables = ("CODEX_HOME", "CODEX_SQLITE_HOME")
    login_variables = ("CODEX_API_KEY",)
    mcp_is_per_session = True
    message_ids_are_unique = False
    session_variable = "CODEX_THREAD_ID"

    def logins(self, settings: Settings) -> Sequence[logins.Login]:
        return (logins.OPENAI,)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        given = launch.credentials(settings)
        if given and not given.base_url and given.id not in (None, "openai"):
            raise ValueError(f"Codex needs the base_url of {given.id!r} along with its key")

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        guarded, user = bool(self.modes(settings)), self._user(settings)
        env = self.environment(settings) | {"NO_BROWSER": "1"}
        env["INITIAL_AGENT_MODE"] = "read-only" if guarded else "agent-full-access"
        if given := launch.credentials(settings):
            env |= {"MODEL_PROVIDER": _ENDPOINT, _KEY_VARIABLE: given.api_key or launch.NO_KEY}
        elif provider := self.provider(settings):
            env["MODEL_PROVIDER"] = provider
        adapter = self.command(settings, env)

        stand_in.keep_private(user.path)
        logged_in: AbstractAsyncContextManager[None]
        if user.own:
            home = databases = user.own
            lent, write = user.lend(user.own), []
            logged_in = stand_in.keeping_copies(
                user.path, home, user.logins(with_account=not given)
            )
        else:
            home = user.stand_in() if guarded and user.can_be_replaced else user.path
            databases = self._databases(settings)
            lent, write = [], [user.path, databases]
            if home != user.path and stand_in.guards_its_config(settings) and not _hides(settings):
                # Its own sandbox cannot nest here. It fills new databases from its files.
                databases, lent, write = home, [user.path], [home, *user.conversations]
                write += [user.path / name for name in user.logins(with_account=True)]
                write = list(filter(Path.exists, write))
            tokens = () if home == user.path else codex_home.LOGINS
            logged_in = stand_in.carrying_back(user.path, home, tokens)
        env |= {"CODEX_HOME": str(home), "CODEX_SQLITE_HOME": str(databases)}
        async with logged_in:
            with tempfile.TemporaryDirectory(prefix="acp-harness-") as name:
                folder, limits = Path(name).resolve(), codex_limits.NO_PROFILE
                if guarded:
                    (scratch := folder / "scratch").mkdir()
                    limits = codex_limits.config(settings, adapter, user, scratch)
                env["CODEX_CONFIG"] = json.dumps(launch.merged(self._config(settings), limits))
                at_start = launch.merged(self._config_at_start(settings), limits)
                env["CODEX_PATH"] = _write_relay(folder, adapter, at_start, guarded)
                read = [folder, *stand_in.python_needs("codex_relay.py"), *user.skills, *lent]
                read += [Path(given) for given in [adapter.env.get("CODEX_PATH")] if given]
                needs = self.needs(settings, read=read, write=write)
                yield attrs.evolve(adapter, env=env, needs=needs)

    def _user(self, settings: Settings) -> UserFolder:
        path = settings.workspace / self.folder(settings, "CODEX_HOME", ".codex")
        return UserFolder(path.resolve(), self.folder(settings, "HOME", ""), own_store(settings))

    def _databases(self, settings: Settings) -> Path:
        user = self._user(settings).path
        named = launch.merged(codex_home.config_in(user), settings.agent_config).get("sqlite_home")
        return user / (named or self.environment(settings).get("CODEX_SQLITE_HOME", ""))

    def shared_store(self, settings: Settings) -> list[Path]:
        return [self._user(settings).path, self._databases(settings)]

    async def move_to_own_store(
        self, settings: Settings, own: Settings, id: str, birthmark: str | None
    ) -> str:
        (shared, databases), folder = self.shared_store(settings), own_store(own)
        assert folder
        await trio.to_thread.run_sync(codex_store.move, shared, databases, folder, id)
        return id

    def _config_at_start(self, settings: Settings) -> Json:
        """Some keys count only then, and it makes titles with nothing else. `ps` shows these."""
        chosen = {key: value for key, value in settings.agent_config.items() if key in _DEFAULTS}
        own = codex_home.config_in(self._user(settings).path).get("mcp_servers", {})
        servers = {name: each for name, each in self._servers(settings).items() if name in own}
        chosen |= {"sqlite_home": str(own_store(settings))} if own_store(settings) else {}
        return launch.merged(_DEFAULTS, chosen) | ({"mcp_servers": servers} if servers else {})

    def _config(self, settings: Settings) -> Json:
        """What each session is started with. It travels in a variable, so it may hold secrets."""
        given = launch.credentials(settings)
        headers = [
            f"CODEX_ACP_PROVIDER_HEADER_{n}" for n in range(len(given.headers if given else ()))
        ]
        hidden = dict.fromkeys([_KEY_VARIABLE, "CODEX_CONFIG", *headers, *self.keys(settings)], "")
        config: Json = {
            "tools": {"update_plan": {"enabled": True}},
            "features": {"default_mode_request_user_input": bool(settings.on_question)},
            "mcp_optional_startup_grace_ms": 30_000,  # So that the first turn has their tools.
            "thread_unload_delay_secs": 0,  # Or a closed session stays locked against others.
            "shell_environment_policy": {"set": hidden},
        }
        config = launch.merged(launch.merged(_DEFAULTS, config), settings.agent_config)
        config = launch.merged(config, {"mcp_servers": self._servers(settings)})
        if not settings.trust_workspace:
            folders = map(str, launch.project_folders(settings))
            config["projects"] = dict.fromkeys(folders, {"trust_level": "untrusted"})  # noqa: RUF024
        if launch.has_endpoint(settings):
            config["model"] = settings.model
        if given:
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
        return config

    def _servers(self, settings: Settings) -> Json:
        """Those of Codex's own config, which may spare any tool the asking."""
        servers: Json = {}
        folders = [self._user(settings).path, *_shared_folders(settings)]
        configs = {str(each / "config.toml"): codex_home.config_in(each) for each in folders}
        for source, config in {**configs, "agent_config": settings.agent_config}.items():
            names = config.get("mcp_servers", {})
            for name in set(names) & set(server_names(settings)) if source in configs else ():
                raise AgentUnavailable(
                    f"{source} has an MCP server {name!r} too: rename one of them"
                )
            for name, server in names.items():
                per_tool = {tool: {"approval_mode": "prompt"} for tool in server.get("tools", ())}
                servers = launch.merged(servers, {name: {"tools": per_tool}})
        asking = {"default_tools_approval_mode": "prompt"}
        return {name: each | asking for name, each in servers.items() if self.modes(settings)}

    def before_open(self, settings: Settings, version: str) -> None:
        super().before_open(settings, version)
        if self.modes(settings):
            codex_home.refuse_allow_rules(_shared_folders(settings))
            if not ((user := self._user(settings)).can_be_replaced or user.own):
                way_out = "log in with cli_auth_credentials_store = 'file', "
                codex_home.refuse_allow_rules([user.path], way_out)

    def session_params(self, settings: Settings, params: Json) -> Json:
        if settings.trust_workspace:
            return params
        texts = launch.instructions(settings, "AGENTS.override.md", "AGENTS.md")
        return launch.with_instructions(params, texts)

    def is_transient(self, error: HarnessError) -> bool:
        details = dig(error.data, "details") if isinstance(error, AgentError) else ""
        return bool(_STILL_CLOSING.search(f"{error} {details}"))

    async def is_gone(self, error: AgentError, session: AgentSession, params: Json) -> bool:
        # Deleting a conversation archives it.
        details = str(dig(error.data, "details"))
        return error.code == NOT_FOUND or bool(re.search("no rollout found|is archived", details))

    def needs_relaunch_for_model(self, settings: Settings) -> bool:
        return launch.has_endpoint(settings)

    def provider(self, settings: Settings) -> str | None:
        return settings.provider.id if settings.provider else None

    def modes(self, settings: Settings) -> Sequence[str]:
        # The relay makes it ask in any, but only this one would be safe without that.
        return () if launch.policy(settings).allows_everything else ("read-only",)

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter:
        return _Adapter(settings, emit, self, self._user(settings))


def _hides(settings: Settings) -> bool:
    return bool((found := _sandbox.backend(settings)) and found.hides)


def _shared_folders(settings: Settings) -> list[Path]:
    """Where Codex finds config besides the user's own."""
    projects = launch.project_folders(settings) if settings.trust_workspace else []
    return [Path("/etc/codex"), *(folder / ".codex" for folder in projects)]


def _write_relay(folder: Path, adapter: Command, config: Json, guarded: bool) -> str:
    """The program that codex-acp is to start in the place of Codex."""
    parents = Path(adapter.argv[0]).resolve().parents
    bundled = (each / "node_modules/@openai/codex/bin/codex.js" for each in parents)
    codex = adapter.env.get("CODEX_PATH") or next(filter(Path.is_file, bundled), None)
    plan = {
        # `cli` finds it behind a version manager's shim too, at the cost of a process.
        "argv": [str(codex)] if codex else [adapter.argv[0], "cli"],
        "config": [word for key in config for word in ("-c", f"{key}={_toml(config[key])}")],
        "profile": config["default_permissions"] if guarded else None,
    }
    (folder / "plan.json").write_text(json.dumps(plan))
    line = stand_in.python_line("codex_relay.py", str(folder / "plan.json"))
    stand_in.write_program(folder / "codex", f"exec {line}")
    return str(folder / "codex")


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(value[key])}" for key in value) + "}"
    return json.dumps(value, ensure_ascii=False)


def _as_written(command: str) -> str:
    """codex-acp leaves a line in the quotes of `bash -c`, if they are of more than one kind."""
    if command[:1] in ("'", '"') and len(words := _words(command)) == 1:
        return words[0]
    return command


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return []


class _Adapter(DiscreetAdapter):
    def __init__(
        self, settings: Settings, emit: Callable[[Json], None], runtime: Codex, user: UserFolder
    ) -> None:
        super().__init__(settings, emit, runtime)
        self._user = user
        self._failure: str | None = None
        self._outputs: dict[str, str] = {}
        self._mcp_calls: dict[str, Json] = {}

    async def set_up(self, session: AgentSession, params: Json) -> None:
        self._session = session
        await super().set_up(session, params)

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
        super().update(update)

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        request = self.without_outside_text(request)
        if call := self._mcp_calls.pop(request.tool_call_id, None):
            request = attrs.evolve(request, input=call.get("arguments"))
            return mcp_call(request, call.get("server"), call["tool"])
        if command := dig(params, "toolCall", "rawInput", "command"):
            folder = dig(params, "toolCall", "rawInput", "cwd")
            request = attrs.evolve(request, command=_as_written(command), cwd=folder)
            skills = self._user.skills  # The model reads them as it does any file.
            if any(str(each) in command for skill in skills for each in (skill, skill.resolve())):
                return (
                    None if await stand_in.only_reads(self.settings, request, skills) else request
                )
        return request

    async def refused(self, request: PermissionRequest) -> None:
        # Its model hears only "rejected by user". This joins the turn after that.
        text = f"<system-reminder>{launch.refusal(request)}</system-reminder>"
        steer = {
            "prompt": [{"type": "text", "text": text}],
            "_meta": {"steering": {"idleBehavior": "promptRequired"}},  # Never a turn of its own.
        }
        with suppress(AgentError):
            await self._session.request("_session/steering", steer)

    def answer(self, reply: Json | HarnessError) -> Json | HarnessError:
        if self._failure is None or isinstance(reply, HarnessError):
            return reply
        if "reason: max_output_tokens" in self._failure:
            return reply | {"stopReason": "max_tokens"}
        return AgentError(self._failure.strip() or "the model failed")
