"""OpenCode 1 (npm `opencode-ai`) and 2 (npm `@opencode/cli`)."""

import json
import os
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from secrets import token_hex

import attrs
import trio

from .._host.calls import as_mcp_call, with_kind
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AuthRequired, HarnessError
from .._values.policy import READING, PermissionRequest
from .._values.sandbox import Sandbox
from .._values.settings import Settings
from . import launch, logins, opencode_login, ripgrep, stand_in, store_rows
from . import opencode_scripts as scripts
from .base import Adapter, AgentSession
from .named_stores import lend, own_file, own_store
from .updates import dig, plan, refuse_binary, said
from .versions import Releases, numbers

# A config file can loosen the built-in agents, so the modes are agents that no file knows of.
_MODES = {"build": "acp-harness-build", "plan": "acp-harness-plan"}
_ENDPOINT = "acp-harness"
_KINDS = {
    **dict.fromkeys(["write", "edit", "patch", "apply_patch"], "edit"),
    **dict.fromkeys(["glob", "grep"], "search"),
    **dict.fromkeys(["bash", "shell"], "execute"),
    **dict.fromkeys(["webfetch", "websearch"], "fetch"),
    "read": "read",
}
_REFUSED_KEY = re.compile(r"\b401\b|unauthori[sz]ed|authenticat|api.?key", re.IGNORECASE)
# An escape or a substitution could spell the key as well.
_PLUGIN_KEY = re.compile(rb'"plugins?"|\\u00[67]|\{(env|file):[^"]{0,4096}"\s*[:/]')
_MCP_SETTLE_SECONDS = 1.0
_INPUT_SECONDS = 5.0
_MOST_LISTED = 100
_PATCHED = re.compile(r"(?m)^\s*\*\*\* (?:(?:Add|Update|Delete) File|Move to):(.*)")
_SAVED = re.compile(r"(?i)full output saved to:? (/[^\n\0]*?/(?:tool|sh)_\w+(?:\.out)?)\]?$", re.M)
_REJECTED = "The user rejected permission"
_VERSIONS = {"anthropic": "/v1", "google": "/v1beta"}  # Their own clients add these to a URL.
_IMPORTED = time.time()
_ENDS = 4096  # Of a result, where it says so.
_VERSION_2 = Releases("@opencode/cli", least="2.1.2", tested="2.2.5")
_SHARED = (".claude/CLAUDE.md", ".claude/skills", ".agents/skills")
_OUR_SECRETS = ("OPENCODE_CONFIG_CONTENT", "OPENCODE_SERVER_PASSWORD")
_MOVED = {kind: f"XDG_{kind.upper()}_HOME" for kind in ("data", "state", "cache")}
# To read, for a principal with a store: the model last chosen, and what it has downloaded.
_LENT = {"state": ["model.json"], "cache": ["bin/*", "packages/*", "npm/*"]}


class OpenCode(launch.NamedRuntime):
    id = program = "opencode"
    package = "opencode-ai"
    least_version = "1.18.33"
    tested_version = "1.19.5"
    folder_variables = ("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR")
    login_variables = ("OPENCODE_API_KEY",)
    delivers_system_prompt = True
    mcp_is_per_session = False
    models_name_their_provider = True

    def logins(self, settings: Settings) -> Sequence[logins.Login]:
        chosen = (settings.provider, settings.model, settings.agent_config)
        return [*logins.COMMON, *logins.clouds(f"{chosen}{self._user_config(settings)}")]

    def _user_config(self, settings: Settings) -> str:
        folder = self.xdg_folder(settings, "config")
        folders = {folder, self.folder(settings, "OPENCODE_CONFIG_DIR", str(folder))}
        names = ("config.json", "opencode.json", "opencode.jsonc")
        files = [each / name for each in folders for name in names]
        return "".join(map(launch.text_of, [*files, self.folder(settings, "OPENCODE_CONFIG", "")]))

    def releases(self, version: str) -> Releases:
        return _VERSION_2 if numbers(version) >= (2,) else super().releases(version)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if (given := launch.credentials(settings)) and not (given.id or given.base_url):
            raise ValueError("OpenCode knows many providers: give the Provider an id or a base_url")

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        env = self.environment(settings) | {"OPENCODE_DISABLE_AUTOUPDATE": "1"}
        if launch.credentials(settings):
            env["OPENCODE_AUTH_CONTENT"] = "{}"
        if not settings.trust_workspace:
            env["OPENCODE_DISABLE_PROJECT_CONFIG"] = "1"
        # Version 1 serves all of its store on loopback, and by default to anyone.
        env["OPENCODE_SERVER_PASSWORD"] = token_hex(16)
        async with AsyncExitStack() as stack:
            if store := own_store(settings):
                env |= {variable: str(store / kind) for kind, variable in _MOVED.items()}
                env["OPENCODE_DB"] = str(own_file(store, opencode_login.DATABASE))
                if not launch.credentials(settings):
                    theirs = self.xdg_folder(settings, "data"), self._database(settings)
                    await stack.enter_async_context(opencode_login.lent(*theirs, store))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="acp-harness-")))
            provider = _provider(settings) or self._addresses(settings)
            config = launch.merged(self._config(settings, folder), provider)
            # OpenCode expands these two in the config's text, before it parses it.
            text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(config))
            command = self.command(settings, env | {"OPENCODE_CONFIG_CONTENT": text}, "acp")
            yield attrs.evolve(
                command,
                env=launch.first_on_path(folder / "bin", command.env),
                cwd=folder,  # So that nothing in the workspace loads before `before_open`.
                needs=self._needs(settings, folder),
            )

    def _store(self, settings: Settings) -> Path:
        """The folder of its conversations. Its login is there too."""
        store = own_store(settings)
        return store / opencode_login.DATA if store else self.xdg_folder(settings, "data")

    def _database(self, settings: Settings) -> Path:
        """The shared one."""
        return self.xdg_folder(settings, "data") / settings.env.get("OPENCODE_DB", "opencode.db")

    def shared_store(self, settings: Settings) -> list[Path]:
        # These hold the password of the user's own server.
        services = sorted(self.xdg_folder(settings, "config").glob("service*.json"))
        return [*(self.xdg_folder(settings, kind) for kind in _MOVED), *services]

    async def move_to_own_store(
        self, settings: Settings, own: Settings, id: str, birthmark: str | None
    ) -> str:
        store = own_store(own)
        assert store
        databases = self._database(settings), own_file(store, opencode_login.DATABASE)
        results = store_rows.Results(self._store(settings), store, opencode_login.DATA)
        return await trio.to_thread.run_sync(store_rows.move, *databases, id, results)

    def _needs(self, settings: Settings, folder: Path) -> Sandbox:
        env = self.environment(settings)
        config, state, cache = (self.xdg_folder(settings, k) for k in ("config", "state", "cache"))
        for each in (config, state, cache):
            each.mkdir(parents=True, exist_ok=True)
        stand_in.keep_private(data := self.xdg_folder(settings, "data"))
        home = self.folder(settings, "HOME", "")
        configs = [config, self.folder(settings, "OPENCODE_CONFIG_DIR", str(config))]
        configs.append(home / ".opencode")
        # Its plugins are in these, so they are not writable. Version 1 dies if it cannot add this.
        for each in configs:
            with suppress(OSError), (each / ".gitignore").open("x") as file:
                file.write("node_modules\npackage.json\npackage-lock.json\nbun.lock\n.gitignore")
        named = [Path(path) for path in [env.get("OPENCODE_CONFIG")] if path]
        quoted = re.findall(r"\{file:([^}]+)\}", self._user_config(settings))  # Such as a key.
        named += launch.files_named(quoted, home, config)
        read = [folder, *configs, *named, *(home / name for name in _SHARED)]
        if not (store := own_store(settings)):
            return self.needs(settings, read=read, write=[data, state, cache])
        for kind, patterns in _LENT.items():
            read += lend(self.xdg_folder(settings, kind), store, f"{kind}/{self.id}", patterns)
        tokens = lend(data, store, opencode_login.DATA, ["mcp-auth.json"])
        return self.needs(settings, read=read, write=tokens)

    def _config(self, settings: Settings, folder: Path) -> Json:
        policy, path = launch.policy(settings), self.environment(settings).get("PATH", os.defpath)
        asking = not policy.allows_everything
        config = {"autoupdate": False, "share": "disabled", **settings.agent_config}
        # Version 1 then tells its model no reason, so a callback's is left to a further prompt.
        goes_on = {"continue_loop_on_deny": not callable(policy.base)}
        config = launch.merged(config, {"experimental": goes_on})
        rules = _rules(settings)
        (folder / "bin").mkdir()
        if asking:
            config["snapshot"] = False  # It would copy the workspace's secrets to its store.
            if git := shutil.which("git", path=path):
                scripts.git(folder, git, settings)
            if rg := self._ripgrep(settings):
                ripgrep.install(folder / "bin", rg, settings)
        shell = shutil.which(str(config.get("shell", "bash")), path=path) or "/bin/sh"
        hidden = (*_OUR_SECRETS, *self.keys(settings))
        # A line that is not asked about has no command, and can only open or empty a file.
        is_free = policy.runs_any_command and not callable(policy.base)
        asked = not is_free or any(rule.path for rule in policy.deny)
        env = self.environment(settings)
        usual = {name: env.get(name) for name in _MOVED.values() if own_store(settings)}
        config["shell"] = scripts.shell(folder, shell, dict.fromkeys(hidden) | usual, asked=asked)
        config["plugins"] = [*config.get("plugins", ()), scripts.plugin(folder, asking=asking)]
        files = list(config.get("instructions", ()))
        if not settings.trust_workspace:
            config |= {"formatter": False, "lsp": False}  # Both run the project's own programs.
            files += launch.instruction_files(settings, "AGENTS.md", "CLAUDE.md")
        if settings.system_prompt:
            files.append(folder / "system-prompt.md")
            files[-1].write_bytes(settings.system_prompt.encode())
        planning = rules | {"edit": "deny", "bash": "deny"}
        agents = {
            _MODES["build"]: {"mode": "primary", "permission": rules},
            _MODES["plan"]: {"mode": "primary", "permission": planning},
        }
        return config | {
            "instructions": list(map(str, files)),
            "default_agent": _MODES["build"],
            "agent": {**config.get("agent", {}), **agents},
        }

    def _ripgrep(self, settings: Settings) -> str | None:
        """The one that every process of this runtime has found. One without it downloads one."""
        if found := shutil.which("rg", path=self.environment(settings).get("PATH")):
            return found
        downloaded = self.xdg_folder(settings, "cache") / "bin/rg"
        is_old = os.path.isfile(downloaded) and downloaded.stat().st_ctime < _IMPORTED
        return str(downloaded) if is_old else None

    def _addresses(self, settings: Settings) -> Json:
        """Config for the addresses in its variables, unless its own config gives another."""
        own = f"{self._user_config(settings)}{json.dumps(settings.agent_config, default=str)}"
        providers = {}
        for name, url in logins.addresses(self.environment(settings)).items():
            if name in _VERSIONS:
                url = launch.without_version(url) + _VERSIONS[name]
            if not re.search(rf'"{name}"\s*:[^}}]*"baseURL"', own):
                providers[name] = {"options": {"baseURL": url}}
        return {"provider": providers} if providers else {}

    def session_params(self, settings: Settings, params: Json) -> Json:
        return launch.without_variables(params, _OUR_SECRETS)

    def before_open(self, settings: Settings, version: str) -> None:
        super().before_open(settings, version)
        if version.startswith("1."):
            self.refuse_questions(settings)
        if not settings.trust_workspace and not re.match(r"[2-9]\.", version):
            self.refuse_workspace_code(_plugins(settings), "use OpenCode 2, ")

    def explain(self, error: AgentError) -> AgentError:
        # Version 1 passes on the provider's words, but not its status.
        if dig(error.data, "errorName") == "APIError" and _REFUSED_KEY.search(str(error)):
            return AuthRequired(str(error), error.code, error.data)
        return error

    def is_transient(self, error: HarnessError) -> bool:
        # Processes that start together race to set up the database.
        return bool(re.search("Failed query|database is locked", str(error)))

    async def is_gone(self, error: AgentError, session: AgentSession, params: Json) -> bool:
        if dig(error.data, "service") != "session":
            return await super().is_gone(error, session, params)
        # Version 1 has the same words for any failure of its store, so its list has to tell.
        listed = (await session.request("session/list", {"cwd": params["cwd"]}))["sessions"]
        ids = [each["sessionId"] for each in listed]
        return len(ids) < _MOST_LISTED and params["sessionId"] not in ids

    def needs_relaunch_for_model(self, settings: Settings) -> bool:
        return launch.has_endpoint(settings)

    def modes(self, settings: Settings) -> Sequence[str]:
        return () if launch.policy(settings).allows_everything else tuple(_MODES.values())

    def match_option(
        self, settings: Settings, option: str, requested: str, offered: Mapping[str, str]
    ) -> str | None:
        if option == "model" and launch.has_endpoint(settings):
            return f"{_ENDPOINT}/{requested}"
        if option == "mode":
            requested = _MODES.get(requested, requested)
        return super().match_option(settings, option, requested, offered)

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter:
        return _Adapter(settings, emit, self, self._store(settings), bool(self._ripgrep(settings)))


def _rules(settings: Settings) -> dict[str, str]:
    """The last rule that matches wins."""
    policy = launch.policy(settings)
    rules = {"*": "ask", "todowrite": "allow", "execute": "deny", "skill": "allow"}
    rules |= {"question": "allow" if settings.on_question else "deny"}
    rules |= {"bash": "ask" if policy.may_run_commands else "deny"}
    if not policy.allows_everything:
        # A subagent goes by rules of its own, and the others move the session without asking.
        rules |= {"task": "deny", "opencode_*": "deny"}
    return rules


def _provider(settings: Settings) -> Json:
    if not (given := launch.credentials(settings)):
        return {}
    options = {"apiKey": given.api_key or launch.NO_KEY, "headers": dict(given.headers)}
    if not given.base_url:
        return {"enabled_providers": [given.id], "provider": {given.id: {"options": options}}}
    # Without its modalities, attachments would be dropped on their way to the model.
    model = {"modalities": {"input": ["text", "image", "pdf"], "output": ["text"]}}
    endpoint = {
        "npm": "@ai-sdk/openai-compatible",
        "options": options | {"baseURL": given.base_url},
        "models": {settings.model: model},
    }
    return {
        "model": f"{_ENDPOINT}/{settings.model}",
        "enabled_providers": [_ENDPOINT],
        "provider": {_ENDPOINT: endpoint},
    }


def _plugins(settings: Settings) -> list[Path]:
    found: list[Path] = []
    for folder in launch.project_folders(settings):
        found += folder.glob(".opencode/plugin*/*")
        for config in (*folder.glob("opencode.json*"), *folder.glob(".opencode/opencode.json*")):
            if config.is_file() and _PLUGIN_KEY.search(config.read_bytes()):
                found.append(config)
    return found


class _Adapter(launch.NamedAdapter):
    def __init__(
        self,
        settings: Settings,
        emit: Callable[[Json], None],
        runtime: OpenCode,
        store: Path,
        filters: bool,
    ) -> None:
        super().__init__(settings, emit, runtime)
        real = re.escape(os.path.realpath(store))
        self._a_result = re.compile(rf"{real}/(tool-output|shell/\w+)/[\w.]+")
        self._filters = filters  # Whether its searches go through our ripgrep.
        self._is_version_1 = False
        self._was_rejected = False  # Since the model last spoke.
        self._saved: set[str] = set()  # The files that hold this session's long results.
        self._plans: set[str] = set()
        self._inputs: dict[str, Json] = {}
        self._started: defaultdict[str, trio.Event] = defaultdict(trio.Event)

    async def set_up(self, session: AgentSession, params: Json) -> None:
        await super().set_up(session, params)
        self._is_version_1 = session.version.startswith("1.")
        # Version 2 offers a server's tools a moment after it answers, and sends no sign of it.
        if params["mcpServers"] and not self._is_version_1:
            await trio.sleep(_MCP_SETTLE_SECONDS)

    def prompt(self, blocks: list[Json]) -> list[Json]:
        refuse_binary(blocks, "opencode", but="application/pdf")
        for of_last_turn in (self._plans, self._inputs, self._started):
            of_last_turn.clear()
        self._was_rejected = False
        return super().prompt(blocks)

    def update(self, update: Json) -> None:
        if update.get("sessionUpdate") == "tool_call":
            update.setdefault("name", update.get("title"))  # Version 1 has it only there.
            # Some endpoints give every call the same id.
            self._plans.discard(update["toolCallId"])
            self._started.pop(update["toolCallId"], None)
            if update["name"] == "todowrite":
                self._plans.add(update["toolCallId"])
        if said(update):
            self._was_rejected = False
        if update.get("status") == "in_progress" and update.get("rawInput"):
            self._inputs[update["toolCallId"]] = update["rawInput"]
            self._started[update["toolCallId"]].set()
        elif update.get("status") in ("completed", "failed"):
            self._inputs.pop(update["toolCallId"], None)
            self._note_saved(update)
            self._was_rejected |= _REJECTED in str(dig(update, "rawOutput", "error"))
        if update.get("toolCallId") not in self._plans:
            self.emit(update)
        elif update.get("status") == "completed":
            todos = dig(update, "rawOutput", "metadata", "todos")
            self.emit(plan(todos or dig(update, "rawInput", "todos") or ()))

    def stopped_at_refusal(self, reply: Json) -> bool:
        if self._is_version_1:  # It says `end_turn`.
            return self._was_rejected and callable(launch.policy(self.settings).base)
        return super().stopped_at_refusal(reply)

    def _note_saved(self, update: Json) -> None:
        for item in update.get("content") or ():
            text = str(dig(item, "content", "text"))
            for path in map(os.path.realpath, _SAVED.findall(f"{text[:_ENDS]}\n{text[-_ENDS:]}")):
                if self._a_result.fullmatch(path):
                    self._saved.add(path)

    async def _search(self, request: PermissionRequest) -> PermissionRequest | None:
        if self._is_version_1:  # Given a file, it searches all of its folder.
            named = (self.settings.workspace / path for path in request.paths)
            folders = (str(path.parent) for path in named if not os.path.isdir(path))
            request = attrs.evolve(request, paths=(*request.paths, *folders))
        is_safe = self._filters and await ripgrep.makes_safe(self.settings, request)
        return None if is_safe else request

    def _reads_back(self, request: PermissionRequest) -> bool:
        """Whether it reads a saved result. Version 1 would search the whole of its folder."""
        path = dig(request.input, "filePath" if self._is_version_1 else "path")
        tools = ("read",) if self._is_version_1 else ("read", "grep")
        is_absolute = isinstance(path, str) and path.startswith("/") and "\0" not in path
        if request.name not in tools or not is_absolute:
            return False
        real = os.path.realpath(path)
        # In a principal's own store, one from an earlier process is theirs too.
        return real in self._saved or bool(own_store(self.settings) and self._a_result.match(real))

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        kind = _KINDS.get(request.name or "")
        if request.diffs:  # For a new file, this is the only place that has one.
            news = {key: dig(params, "toolCall", key) for key in ("toolCallId", "content")}
            self.emit({"sessionUpdate": "tool_call_update", **news})
        if kind in READING:
            # Version 1 leaves the arguments to an update, which may follow the request.
            with trio.move_on_after(_INPUT_SECONDS):
                await self._started[request.tool_call_id].wait()
        request = attrs.evolve(request, input=self._inputs.get(request.tool_call_id, request.input))
        if isinstance(patch := dig(request.input, "patchText"), str):  # A move names two.
            paths = (*request.paths, *map(str.strip, _PATCHED.findall(patch)))
            request = attrs.evolve(request, paths=paths)
        if self._reads_back(request):
            return None
        if request.name == "grep":
            return await self._search(with_kind(request, "search"))
        if kind == "read":
            names = ("AGENTS.md", "CLAUDE.md", "CONTEXT.md")
            return self.with_linked_instructions(with_kind(request, kind), *names)
        if kind:
            return with_kind(request, kind)
        return as_mcp_call(self.settings, with_kind(request, "other"), "{}_".format)
