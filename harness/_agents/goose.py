"""goose (npm `@aaif/goose-acp`, or its own installer)."""

import json
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import attrs

from .._host.calls import as_mcp_call, server_names, with_kind
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AgentUnavailable, AuthRequired, HarnessError
from .._values.policy import PermissionRequest, plain_words
from .._values.settings import Settings
from . import launch, logins
from .base import Adapter, AgentSession
from .updates import dig, notice, plan, refuse_binary, said

_KINDS = {"read": "read", "tree": "search", "write": "edit", "edit": "edit", "shell": "execute"}
# Among its other extensions is a subagent that never asks.
_EXTENSIONS = [{"type": "builtin", "name": "developer"}, {"type": "platform", "name": "todo"}]
_SESSION = "_goose/unstable/session"
_TODO = "todo__todo_write"
_TODO_LINE = re.compile(r"^\s*[-*] \[(.)\] +(.+)", re.MULTILINE)
_FAILURE = re.compile(
    r"Ran into this error.*|.*\bPlease resend your message to (try again|continue)\.", re.DOTALL
)
# goose searches through its shell. These flags neither write, run, follow links nor take a file.
_SEARCHES = {"rg": "cFilnNSuvw", "grep": "cEFhHiIlnorvw", "ls": "1ahlR", "cat": "n"}


class Goose(launch.NamedRuntime):
    id = program = "goose"
    package = "@aaif/goose-acp"
    folder_variables = ("GOOSE_PATH_ROOT", "GOOSE_DISABLE_KEYRING")
    login_variables = ("GOOSE_PROVIDER", "GOOSE_MODEL", "DBUS_SESSION_BUS_ADDRESS")
    delivers_system_prompt = True
    mcp_is_per_session = True
    message_ids_are_unique = False

    def logins(self, settings: Settings) -> Sequence[logins.Login]:
        return logins.COMMON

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
        command = self.command(settings, env | {"GOOSE_MODE": "approve"}, "acp")
        folders = [self._folder(settings, kind) for kind in ("config", "data", "state")]
        for folder in folders:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        yield attrs.evolve(command, needs=self.needs(settings, write=folders))

    def _folder(self, settings: Settings, kind: str) -> Path:
        """Its login is in "config", and its conversations are in "data"."""
        if root := self.environment(settings).get("GOOSE_PATH_ROOT"):
            return Path(root, kind)
        return self.xdg_folder(settings, kind)

    def client_capabilities(self, settings: Settings) -> Json:
        # A tool that the user always allows is not asked about, but it still has to come here.
        # And goose would leave a cancelled command running.
        return {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}

    def before_open(self, settings: Settings, version: str) -> None:
        if not settings.trust_workspace:
            self.refuse_workspace_code(settings.workspace.glob(".agents/plugins/*"))
        config = self.folder(settings, "XDG_CONFIG_HOME", ".config") / "goose"
        if self.environment(settings).get("GOOSE_PATH_ROOT"):
            config = self.folder(settings, "GOOSE_PATH_ROOT", "") / "config"
        path = config / "permission.yaml"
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
        # This list replaces `mcpServers` in session/new, and takes no server with variables.
        plain = [
            {"type": "mcp", "server": each} for each in params["mcpServers"] if not each.get("env")
        ]
        return params | {"_meta": {"enabledExtensions": [*_EXTENSIONS, *plain]}}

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
        return _Adapter(settings, emit)


class _Adapter(launch.NamedAdapter):
    def __init__(self, settings: Settings, emit: Callable[[Json], None]) -> None:
        super().__init__(settings, emit)
        self._plans: set[str] = set()
        self._failure = ""

    def opened(self, result: Json) -> None:
        for each in dig(result, "_meta", "extensionResults") or ():
            if not each.get("success"):
                self.emit(notice(f"MCP server {each.get('name')} failed: {each.get('error')}"))

    async def set_up(self, session: AgentSession, params: Json) -> None:
        if "sessionId" in params:
            # A stored conversation brings back the extensions that it had.
            wanted = [each["name"] for each in (*_EXTENSIONS, *params["mcpServers"])]
            for each in (await session.request(f"{_SESSION}/extensions/list", {}))["extensions"]:
                if each["extension"].get("server", each["extension"])["name"] not in wanted:
                    key = {"extensionKey": each["extensionKey"]}
                    await session.request(f"{_SESSION}/extensions/remove", key)
        elif rest := [each for each in params["mcpServers"] if each.get("env")]:
            self.opened(await session.request("session/load", params | {"mcpServers": rest}))
        if text := self.settings.system_prompt:
            addition = {"mode": "append", "key": "acp-harness", "text": text}
            await session.request(f"{_SESSION}/system-prompt/set", addition)

    def prompt(self, blocks: list[Json]) -> list[Json]:
        refuse_binary(blocks, "goose")
        self._plans.clear()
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
        name = dig(update, "_meta", "goose", "toolCall", "toolName")
        if name == _TODO:
            self._plans.add(update["toolCallId"])
            if isinstance(content := dig(update, "rawInput", "content"), str):
                self.emit(plan(map(_plan_entry, _TODO_LINE.findall(content))))
        elif name:
            self._plans.discard(update["toolCallId"])  # Some endpoints give every call the same id.
            self.emit(update | {"name": name, "kind": _KINDS.get(name, "other")})
        elif update.get("toolCallId") not in self._plans:
            self.emit(update)

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        if request.tool_call_id in self._plans:
            return None
        if not (kind := _KINDS.get(request.name or "") if params else request.kind):
            return as_mcp_call(self.settings, request, lambda server: f"{server.lower()}__")
        request = with_kind(request, kind)
        if (paths := _searched(request.command or "")) is not None:
            return attrs.evolve(request, kind="search", paths=paths)
        return request

    def answer(self, reply: Json | HarnessError) -> Json | HarnessError:
        return AgentError(self._failure) if self._failure and isinstance(reply, dict) else reply


def _link_as_text(link: Json) -> Json:
    """goose drops any link that it cannot read as a local file."""
    return {"type": "text", "text": f"[{link['name']}]({link['uri']})"}


def _plan_entry(line: tuple[str, str]) -> Json:
    mark, content = line
    return {"content": content, "status": "completed" if mark in "xX" else "pending"}


def _searched(line: str) -> tuple[str, ...] | None:
    """The paths that a command reads, if that is all that it does."""
    program, *arguments = plain_words(line) or [""]
    flags = _SEARCHES.get(program)
    unquoted = re.sub(r"""'[^']*'|"[^"]*\"""", "", line)
    if flags is None or re.search(r"[*?~^=]", unquoted):  # The shell would expand these.
        return None
    paths = [word for word in arguments if not re.fullmatch(f"-[{flags}]+", word)]
    if any(word.startswith("-") for word in paths):
        return None
    return tuple(paths[program in ("rg", "grep") :]) or (".",)
