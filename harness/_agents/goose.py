"""goose (npm `@aaif/goose-acp`, or its own installer)."""

import json
import os
import re
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import attrs
import trio

from .._acp.rpc import RequestError
from .._host import files
from .._host.calls import as_mcp_call, server_names, with_kind
from .._host.environment import environment, is_provider_key
from .._host.judge import Judge
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AgentUnavailable, AuthRequired, HarnessError
from .._values.events import Diff
from .._values.policy import PermissionRequest
from .._values.sandbox import Sandbox
from .._values.settings import Settings
from . import goose_servers, launch, logins, stand_in, store_rows, stores
from .base import Adapter, AgentSession
from .named_stores import link, matching, own_file, own_store
from .updates import dig, notice, plan, refuse_binary, said

_KINDS = {"read": "read", "read_image": "read", "tree": "search", "shell": "execute"}
_KINDS |= {"write": "edit", "edit": "edit"}
_AGENT_PROVIDER = re.compile(r".*[-_]acp|claude-code|codex|cursor-agent|gemini-cli", re.IGNORECASE)
_PROVIDER_LINE = re.compile(r"""(?m)^[^#\n]*\b(?:GOOSE_PROVIDER|active_provider)\W+([\w-]+)""")
# Among its other extensions is a subagent that never asks.
_EXTENSIONS = [{"type": "builtin", "name": "developer"}, {"type": "platform", "name": "todo"}]
_SESSION = "_goose/unstable/session"
_SAVED = re.compile(
    r"The response returned from the tool call was larger [^/]*(/.*/goose_mcp_response_\w+\.txt)"
)
_DATABASE = "data/sessions/sessions.db"
_TOKENS = ("secrets.yaml", "*_oauth", "chatgpt_codex", "databricks", "githubcopilot", "kimicode")
_CONFIG = ("*.yaml", "*.md", ".goosehints", "custom_providers", "prompts")
_TODO = "todo__todo_write"
_TODO_LINE = re.compile(r"^\s*[-*] \[(.)\] +(.+)", re.MULTILINE)
_FAILURE = re.compile(
    r"Ran into this error.*|.*\bPlease resend your message to (try again|continue)\.", re.DOTALL
)


class Goose(launch.NamedRuntime):
    id = program = "goose"
    package = "@aaif/goose-acp"
    least_version = tested_version = "1.50.0"
    folder_variables = ("GOOSE_PATH_ROOT", "GOOSE_DISABLE_KEYRING")
    login_variables = ("GOOSE_PROVIDER", "GOOSE_MODEL", "DBUS_SESSION_BUS_ADDRESS")
    delivers_system_prompt = True
    mcp_is_per_session = True
    message_ids_are_unique = False

    def logins(self, settings: Settings) -> Sequence[logins.Login]:
        return [*logins.COMMON, *logins.clouds(" ".join(self.providers(settings)))]

    def providers(self, settings: Settings) -> list[str]:
        """The provider that a new conversation starts with, and any other that it is given."""
        config = {name.upper(): value for name, value in settings.agent_config.items()}
        given = settings.provider
        if given and (given.base_url or given.api_key):
            return ["openai" if given.base_url else str(given.id)]
        first = (os.environ | dict(settings.env) | config).get("GOOSE_PROVIDER")
        text = launch.text_of(self.own_folder(settings, "config") / "config.yaml")
        names = [str(first)] if first else _PROVIDER_LINE.findall(text)
        return names + ([given.id] if given and given.id else [])

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if given := launch.credentials(settings):
            if not given.base_url and (not given.id or given.headers):
                raise ValueError("goose takes a key with an id or base_url, and headers with a URL")
            if any("," in value for value in given.headers.values()):
                raise ValueError("goose cannot send a header whose value has a comma")

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        env = self.environment(settings)
        for name, value in settings.agent_config.items():  # Each key of its config is a variable.
            env[name.upper()] = value if isinstance(value, str) else json.dumps(value)
        for provider, address in logins.addresses(env).items():
            if provider in ("anthropic", "google"):  # It knows these only by its own names.
                env.setdefault(f"{provider.upper()}_HOST", launch.without_version(address))
        given = settings.provider
        if given and given.base_url:
            url = urlsplit(given.base_url.rstrip("/"))
            env |= {
                "GOOSE_DISABLE_KEYRING": "1",
                "GOOSE_PROVIDER": "openai",
                "GOOSE_MODEL": settings.model or "",
                "OPENAI_HOST": url._replace(path="").geturl(),
                "OPENAI_BASE_PATH": f"{url.path}/chat/completions".lstrip("/"),
                "OPENAI_API_KEY": given.api_key or launch.NO_KEY,
                "OPENAI_CUSTOM_HEADERS": ",".join(map("=".join, given.headers.items())),
            }
        elif given and given.id and given.api_key:
            env |= {"GOOSE_PROVIDER": given.id, f"{given.id.upper()}_API_KEY": given.api_key}
            env |= {"GOOSE_MODEL": settings.model} if settings.model else {}
        hidden = (
            [name for name in env if is_provider_key(name)] if launch.credentials(settings) else []
        )
        env |= goose_servers.variables(settings, hidden)
        if store := own_store(settings):
            env["GOOSE_PATH_ROOT"] = str(store)
        command = self.command(settings, env | {"GOOSE_MODE": "approve"}, "acp")
        needs = self._lend(settings, store) if store else self._share(settings)
        # It saves long results there, and we read them back for it: so not the sandbox's own.
        with tempfile.TemporaryDirectory(prefix="acp-harness-", dir=self.state(settings)) as folder:
            yield attrs.evolve(command, env={**command.env, "TMPDIR": folder}, needs=needs)

    def _lend(self, settings: Settings, store: Path) -> Sandbox:
        """It would skip hints that are links, so its folder is one. Only some of it is in reach."""
        config = self.own_folder(settings, "config")
        (config / "custom_providers").mkdir(parents=True, exist_ok=True)  # Or it may not show.
        link(store / "config", config)
        stores.place_in(store, "state/logs")
        read, tokens = (matching(config, patterns) for patterns in (_CONFIG, _TOKENS))
        return self.needs(settings, read=read, write=[store, *tokens])

    def _share(self, settings: Settings) -> Sandbox:
        own = [self.own_folder(settings, kind) for kind in ("data", "state")]
        for folder in own:
            stand_in.keep_private(folder)
        database = self._database(settings)
        database.parent.mkdir(exist_ok=True)
        database.touch(0o600)
        database.chmod(0o600)
        config = self.own_folder(settings, "config")
        config.mkdir(parents=True, exist_ok=True)
        return self.needs(settings, write=[config, *own])

    def own_folder(self, settings: Settings, kind: str) -> Path:
        """Its login is in "config", and its conversations are in "data"."""
        if root := environment(settings, self.folder_variables).get("GOOSE_PATH_ROOT"):
            return Path(root, kind)
        return self.xdg_folder(settings, kind)

    def _database(self, settings: Settings) -> Path:
        if store := own_store(settings):
            return own_file(store, _DATABASE)
        return self.own_folder(settings, "data") / "sessions/sessions.db"

    def state(self, settings: Settings) -> Path:
        store = own_store(settings)
        return store / "state" if store else self.own_folder(settings, "state")

    def shared_store(self, settings: Settings) -> list[Path]:
        return [self.own_folder(settings, kind) for kind in ("data", "state", "config")]

    async def move_to_own_store(
        self, settings: Settings, own: Settings, id: str, birthmark: str | None
    ) -> str:
        def move(store: Path) -> str:
            # Its last ten requests to a model, whoever's they were.
            for log in self.state(settings).glob("logs/llm_request.?.jsonl"):
                log.unlink(missing_ok=True)
            results = store_rows.Results(self.state(settings), store, "state")
            databases = self._database(settings), self._database(own)
            return store_rows.move(*databases, id, results, birthmark)

        store = own_store(own)
        assert store
        return await trio.to_thread.run_sync(move, store)

    async def birthmark(
        self, request: Callable[[str, Json], Awaitable[Json]], id: str
    ) -> str | None:
        """Its ids are a date and a counter, which repeat in another home and after a delete."""
        with suppress(AgentError):
            about = await request(f"{_SESSION}/info", {"sessionId": id})
            return str(dig(about, "session", "_meta", "createdAt") or "") or None
        return None

    def client_capabilities(self, settings: Settings) -> Json:
        # A tool that the user always allows is not asked about, but it still has to come here.
        # And goose would leave a cancelled command running.
        return {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}

    def before_open(self, settings: Settings, version: str) -> None:
        super().before_open(settings, version)
        _refuse_agents(settings, self.providers(settings))
        if not settings.trust_workspace:
            self.refuse_workspace_code(settings.workspace.glob(".agents/plugins/*"))
        path = self.own_folder(settings, "config") / "permission.yaml"
        if not self.modes(settings) or not path.is_file():
            return
        # These would neither ask nor come here.
        servers = "".join(f"|{name}__[\\w-]+" for name in server_names(settings))
        text = re.sub(r"(?ms)^smart_approve:.*?(?=^\S|\Z)", "", path.read_text(errors="replace"))
        for allowed in re.findall(r"(?s)always_allow(.*?)(?=ask_before|never_allow|\Z)", text):
            if tool := re.search(rf"(?i)\b(tree|read_image{servers})\b", allowed):
                raise AgentUnavailable(
                    f"{path} lets goose use {tool[0]} unasked: take it out of always_allow, or "
                    "set permissions='allow-all'"
                )

    def session_params(self, settings: Settings, params: Json) -> Json:
        if "sessionId" in params:  # To load it is to start its provider.
            _refuse_agents(
                settings, _stored_provider(self._database(settings), params["sessionId"])
            )
        # Only session/new reads this list. `set_up` gives it to a stored conversation.
        servers = [goose_servers.extension(settings, each) for each in params["mcpServers"]]
        return params | {"mcpServers": [], "_meta": {"enabledExtensions": [*_EXTENSIONS, *servers]}}

    def match_option(
        self, settings: Settings, option: str, requested: str, offered: Mapping[str, str]
    ) -> str | None:
        value = super().match_option(settings, option, requested, offered)
        return None if option == "provider" and _is_unheld_agent(settings, value or "") else value

    def explain(self, error: AgentError) -> AgentError:
        if not isinstance(error.data, str):
            return error
        if re.search("Provider not set|not found: GOOSE_PROVIDER", error.data):
            advice = "goose has no provider with a key: run `goose configure`, or give a Provider"
            return AuthRequired(advice, error.code, error.data)
        return type(error)(f"{error}: {error.data}", error.code, error.data)

    def modes(self, settings: Settings) -> Sequence[str]:
        return () if launch.policy(settings).allows_everything else ("approve", "chat")

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter:
        return _Adapter(settings, emit, self)


def _stored_provider(database: Path, session_id: str) -> list[str]:
    address = f"{database.absolute().as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, 0.1, uri=True)) as store:
        rows = store.execute("SELECT provider_name FROM sessions WHERE id = ?", [session_id])
        return [str(name) for (name,) in rows]
    return []


def _is_unheld_agent(settings: Settings, provider: str) -> bool:
    """Such a provider runs tools and the workspace's hooks by itself, where no policy reaches."""
    trusted = launch.policy(settings).allows_everything and settings.trust_workspace
    return not trusted and bool(_AGENT_PROVIDER.fullmatch(provider))


def _refuse_agents(settings: Settings, providers: Iterable[str]) -> None:
    for provider in providers:
        if _is_unheld_agent(settings, provider):
            raise AgentUnavailable(
                f"goose's provider {provider} is an agent itself, which no policy holds: run that "
                "agent directly, start a conversation with another as GOOSE_PROVIDER in `env`, "
                "or set permissions='allow-all' and trust_workspace=True"
            )


class _Adapter(launch.NamedAdapter):
    def __init__(self, settings: Settings, emit: Callable[[Json], None], runtime: Goose) -> None:
        super().__init__(settings, emit, runtime)
        self._providers = runtime.providers(settings)
        self._opened: Json = {}
        self._plans: set[str] = set()
        self._old_texts: dict[str, str | None] = {}
        self._saved: set[str] = set()  # The files that hold this session's long results.
        self._state = runtime.state(settings)
        self._run: object = None
        self._failure = ""

    def opened(self, result: Json) -> None:
        self._opened = result

    async def set_up(self, session: AgentSession, params: Json) -> None:
        await super().set_up(session, params)
        self._session = session
        results = dig(self._opened, "_meta", "extensionResults") or ()
        failed = {each.get("name"): each.get("error") for each in results if not each["success"]}
        options = self._opened.get("configOptions") or ()
        provider = next((each["currentValue"] for each in options if each["id"] == "provider"), "")
        if "sessionId" in params:
            # A stored conversation brings back the provider and the extensions that it had.
            if provider not in self._providers:
                default = {"configId": "provider", "value": "goose"}
                await session.request("session/set_config_option", default)
            failed = await _extend(session, params["_meta"]["enabledExtensions"], failed)
        else:
            _refuse_agents(self.settings, [provider])  # From config that we do not read.
        for name, error in failed.items():
            self.emit(notice(f"MCP server {name} failed: {error}"))
        if text := self.settings.system_prompt:
            addition = {"mode": "append", "key": "acp-harness", "text": text}
            await session.request(f"{_SESSION}/system-prompt/set", addition)

    def prompt(self, blocks: list[Json]) -> list[Json]:
        refuse_binary(blocks, "goose")
        self._plans.clear()
        self._old_texts.clear()
        self._failure = ""
        blocks = super().prompt(blocks)
        return [_link_as_text(b) if b["type"] == "resource_link" else b for b in blocks]

    def update(self, update: Json) -> None:
        if text := said(update):
            # goose's own messages have ids of its own making, and come whole.
            if re.fullmatch(r"msg_[-\da-f]{36}", str(update.get("messageId"))):  # noqa: SIM102
                if _FAILURE.fullmatch(text):
                    self._failure = text
                    return
            self.emit(notice(text) if dig(update, "_meta", "goose", "fallbackContent") else update)
            return
        self._run = dig(update, "_meta", "goose", "activeRunId") or self._run
        if saved := _SAVED.fullmatch(str(dig(update, "content", 0, "content", "text"))):  # noqa: SIM102
            if Path(saved[1]).parent.parent == self._state:
                self._saved.add(saved[1])
        name = dig(update, "_meta", "goose", "toolCall", "toolName")
        if name == _TODO:
            self._plans.add(update["toolCallId"])
            if isinstance(content := dig(update, "rawInput", "content"), str):
                self.emit(plan(map(_plan_entry, _TODO_LINE.findall(content))))
        elif name:
            self._plans.discard(update["toolCallId"])  # Some endpoints give every call the same id.
            self.emit(update | {"name": name, "kind": _KINDS.get(name, "other")})
        elif update.get("toolCallId") not in self._plans:
            if dig(update, "content", 0, "type") == "diff":
                old = self._old_texts.pop(update["toolCallId"], None)
                update["content"][0]["oldText"] = update["content"][0].get("oldText") or old
            self.emit(update)

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        if request.tool_call_id in self._plans:
            return None
        if not (kind := _KINDS.get(request.name or "") if params else request.kind):
            return as_mcp_call(self.settings, request, lambda server: f"{server.lower()}__")
        request = with_kind(request, kind)
        if request.name == "read_image":
            return _with_source(request)
        if kind == "read" and request.paths and all(map(self._is_saved, request.paths)):
            return None
        if kind == "edit":
            return await self._with_diff(request)
        return request

    def _is_saved(self, path: str) -> bool:
        """In a principal's own store, a result from an earlier process is theirs too."""
        if not own_store(self.settings) or "\0" in path or not os.path.isabs(path):
            return path in self._saved
        real = Path(os.path.realpath(path))
        return real.parent.parent == self._state.resolve() and real.match("goose_mcp_response_*")

    async def refused(self, request: PermissionRequest) -> None:
        # Its own words tell the model to stop. This joins the turn after them.
        text = f"<system-reminder>{launch.refusal(request)}</system-reminder>"
        steer = {"expectedRunId": self._run, "prompt": [{"type": "text", "text": text}]}
        with suppress(AgentError):  # The turn is over.
            await self._session.request(f"{_SESSION}/steer", steer)

    async def _with_diff(self, request: PermissionRequest) -> PermissionRequest:
        path, new, before, after = (
            dig(request.input, key) for key in ("path", "content", "before", "after")
        )
        if not isinstance(path, str):
            return request
        old = await _old_text(self.settings, path)
        if request.name == "edit" and isinstance(before, str) and isinstance(after, str):
            old, new = (old, old.replace(before, after, 1)) if old else (before, after)
        if not isinstance(new, str):
            return request
        self._old_texts[request.tool_call_id] = old
        return attrs.evolve(request, diffs=(Diff(str(self.settings.workspace / path), old, new),))

    def answer(self, reply: Json | HarnessError) -> Json | HarnessError:
        return AgentError(self._failure) if self._failure and isinstance(reply, dict) else reply


async def _extend(session: AgentSession, wanted: list[Json], failed: Json) -> Json:
    """Leave a session with these extensions alone. Returns the errors of those that fail."""
    missing = {each.get("server", each)["name"]: each for each in wanted}
    for stored in (await session.request(f"{_SESSION}/extensions/list", {}))["extensions"]:
        server = stored["extension"].get("server")
        name = (server or stored["extension"])["name"]
        if name in missing and name not in failed and server == missing[name].get("server"):
            del missing[name]
        else:
            key = {"extensionKey": stored["extensionKey"]}
            await session.request(f"{_SESSION}/extensions/remove", key)
    errors = {}
    for name, extension in missing.items():
        try:
            await session.request(f"{_SESSION}/extensions/add", {"extension": extension})
        except AgentError as error:
            errors[name] = error.data or error
    return errors


async def _old_text(settings: Settings, path: str) -> str | None:
    """A file's text, or None if there is no file. It is "" if it cannot or may not be shown."""
    judge = Judge(settings)
    with suppress(OSError, ValueError, RequestError):
        if not os.path.exists(real := judge.places.real(path)):
            return None
        if await judge.may_show(real, launch.policy(settings).base == "allow-all"):
            return await files.read(settings, real, None, None)
    return ""


def _with_source(request: PermissionRequest) -> PermissionRequest:
    source = str(dig(request.input, "source")).strip()
    if re.match(r"[a-z][a-z\d+.-]*:", re.sub(r"[\0- ]", "", source), re.IGNORECASE):
        is_web = source.lower().startswith(("http://", "https://"))
        return attrs.evolve(request, kind="fetch" if is_web else "read", paths=())
    return attrs.evolve(request, paths=(source, str(dig(request.input, "source"))))


def _link_as_text(link: Json) -> Json:
    """goose drops any link that it cannot read as a local file."""
    return {"type": "text", "text": f"[{link['name']}]({link['uri']})"}


def _plan_entry(line: tuple[str, str]) -> Json:
    mark, content = line
    return {"content": content, "status": "completed" if mark in "xX" else "pending"}
