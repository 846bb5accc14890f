"""Claude, through npm `@agentclientprotocol/claude-agent-acp`."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import attrs
import trio

from .._host.calls import with_kind
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AuthRequired, HarnessError
from .._values.policy import READING, PermissionRequest
from .._values.sandbox import Sandbox
from .._values.settings import Settings
from . import claude_store, launch, logins, ripgrep, stand_in
from .base import Adapter, AgentSession
from .named_stores import own_store
from .updates import dig, notice, refuse_binary, said

_ASKING = ["Read", "Glob", "Grep", "Write", "Edit", "NotebookEdit", "WebFetch", "WebSearch"]
_HARMLESS = ["TaskCreate", "TaskUpdate", "TaskList", "TaskGet", "AskUserQuestion"]
_PLATFORM = r"CLAUDE_CODE_USE_(?:BEDROCK|VERTEX|FOUNDRY|MANTLE|GATEWAY|ANTHROPIC_\w+)"
_SWITCHES = logins.Login(
    ("CLAUDE_CODE_USE_*", "CLAUDE_CODE_SKIP_*_AUTH", "CLAUDE_CODE_CLIENT_*"),
    files=("CLAUDE_CODE_CLIENT_CERT", "CLAUDE_CODE_CLIENT_KEY"),
)
_OUR_SECRETS = ("ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS")
_KEYS = (*_OUR_SECRETS, "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")  # Also from its config.
_FAILURE = re.compile(r"API Error: |Failed to authenticate|Invalid API key|Not logged in")


class Claude(launch.NamedRuntime):
    id = "claude"
    program = "claude-agent-acp"
    package = "@agentclientprotocol/claude-agent-acp"
    least_version = tested_version = "0.117.1"
    folder_variables = ("CLAUDE_CONFIG_DIR",)
    login_variables = ("CLAUDE_CODE_OAUTH_TOKEN",)
    mcp_is_per_session = True
    message_ids_are_unique = False

    def logins(self, settings: Settings) -> Sequence[logins.Login]:
        return [logins.ANTHROPIC, _SWITCHES, *logins.clouds(" ".join(self._platforms(settings)))]

    def _platforms(self, settings: Settings) -> list[str]:
        """The switches that send it to a cloud's models in place of Anthropic's."""
        found = []
        env = dict(settings.env)
        if not launch.credentials(settings):
            env = os.environ | env
            text = launch.text_of(self._folder(settings) / "settings.json")
            found = re.findall(rf'"({_PLATFORM})"\s*:\s*"?(?:1|true)', text)
        on = [name for name, value in env.items() if value.lower() not in ("", "0", "false")]
        return found + [name for name in on if re.fullmatch(_PLATFORM, name)]

    def _folder(self, settings: Settings) -> Path:
        """Its login is here, and its conversations are in "projects" within."""
        return self.folder(settings, "CLAUDE_CONFIG_DIR", ".claude")

    def shared_store(self, settings: Settings) -> list[Path]:
        temporary = self.folder(settings, "TMPDIR", "/tmp") / f"claude-{os.getuid()}"
        logs = self.folder(settings, "XDG_CACHE_HOME", ".cache") / "claude-cli-nodejs"
        return [self._folder(settings), temporary, logs]

    async def move_to_own_store(
        self, settings: Settings, own: Settings, id: str, birthmark: str | None
    ) -> str:
        store = own_store(own)
        assert store
        await trio.to_thread.run_sync(claude_store.move, self._folder(settings), store, id)
        return id

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        env = self.environment(settings) | {
            "DISABLE_AUTOUPDATER": "1",
            "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
        }
        if not launch.policy(settings).allows_everything:
            # Or a `cd` would last, and later lines would be judged in the wrong folder.
            env["CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR"] = "1"
        if given := launch.credentials(settings):
            env |= {
                # Or the user's settings could put in an endpoint or a token of their own.
                "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
                "ANTHROPIC_API_KEY": given.api_key or launch.NO_KEY,
                "ANTHROPIC_CUSTOM_HEADERS": "\n".join(map(": ".join, given.headers.items())),
            }
            if given.base_url:
                env["ANTHROPIC_BASE_URL"] = launch.without_version(given.base_url)
                env["ANTHROPIC_MODEL"] = env["ANTHROPIC_SMALL_FAST_MODEL"] = settings.model or ""
        if not (own_store(settings) or self.needs_own_store(settings)):
            env["CLAUDE_CODE_DISABLE_AUTO_MEMORY"] = "1"  # Notes from others' conversations.
        async with AsyncExitStack() as stack:
            variables, home = await stack.enter_async_context(self._home(settings))
            env |= variables
            ours = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="acp-harness-")))
            command = self.command(settings, env)
            hidden = [n for n in self.keys(settings) if n not in settings.env or "ANTHROPIC" in n]
            lines = [f". {shlex.quote(path)}" for path in [env.get("CLAUDE_ENV_FILE")] if path]
            lines.append(f"unset {shlex.join([*_KEYS, *hidden])}")
            stand_in.write_program(ours / "env.sh", *lines)
            env["CLAUDE_ENV_FILE"] = str(ours / "env.sh")  # Read before each command.
            if not launch.policy(settings).allows_everything and (rg := self._ripgrep(settings)):
                (ours / "bin").mkdir()
                (ours / "rg").symlink_to(rg)
                ripgrep.install(ours / "bin", str(ours / "rg"), settings)
                env = launch.first_on_path(ours / "bin", env) | {"USE_BUILTIN_RIPGREP": "0"}
            read = [ours, *home.read, *self._key_helper(settings)]
            needs = self.needs(settings, read=read, write=home.write)
            yield attrs.evolve(command, env=env, needs=needs)

    @asynccontextmanager
    async def _home(self, settings: Settings) -> AsyncIterator[tuple[dict[str, str], Sandbox]]:
        """The variables that give it its config folder, and what it needs of the user's."""
        folder = self._folder(settings)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        stand_in.keep_private(folder / "projects")
        # Its tokens are in the folder. This file has the account, and servers that it would run.
        account = self.folder(settings, "CLAUDE_CONFIG_DIR", "") / ".claude.json"
        own = own_store(settings)
        if not (own or stand_in.guards_its_config(settings)):
            yield {}, Sandbox(read=[account], write=[folder])
            return
        with tempfile.TemporaryDirectory(prefix=claude_store.STAND_IN_PREFIX) as name:
            store = own or Path(name).resolve()
            variables = {"CLAUDE_CONFIG_DIR": str(store)}
            if sys.platform == "darwin":  # Its login is in the keychain, under this folder's name.
                theirs = self.environment(settings).get("CLAUDE_CONFIG_DIR", "")
                variables["CLAUDE_SECURESTORAGE_CONFIG_DIR"] = theirs
            config = claude_store.furnish(folder, account, store)
            write = [] if own else [store, *claude_store.share_conversations(folder, store)]
            names = [] if launch.credentials(settings) else [claude_store.LOGIN]
            async with stand_in.keeping_copies(folder, store, names):
                yield variables, Sandbox(read=config, write=write)

    def _key_helper(self, settings: Settings) -> list[Path]:
        """The files in the command that prints the user's key."""
        folder = self._folder(settings)
        line = re.search(
            r'"apiKeyHelper"\s*:\s*"((?:[^"\\]|\\.)*)', launch.text_of(folder / "settings.json")
        )
        if not line or launch.credentials(settings):
            return []
        words = re.findall(r"[~$/][\w./@+-]+", line[1])
        return launch.files_named(words, self.folder(settings, "HOME", ""), folder)

    def _ripgrep(self, settings: Settings) -> str | Path | None:
        """The one on PATH, or else Claude's own program, which is one when it is called `rg`."""
        env = self.environment(settings)
        adapter = self.find(settings, env)
        folders = Path(adapter).resolve().parents if adapter else ()
        pattern = "node_modules/@anthropic-ai/claude-agent-sdk-*/claude"
        own = (path for folder in folders for path in sorted(folder.glob(pattern)))
        return shutil.which("rg", path=env.get("PATH")) or next(own, None)

    def session_params(self, settings: Settings, params: Json) -> Json:
        if "sessionId" in params and not own_store(settings):
            claude_store.mend(self._folder(settings), params["sessionId"])
        policy = launch.policy(settings)
        options: Json = {"emitRawSDKMessages": [{"type": "system", "subtype": "api_retry"}]}
        ours: Json = {"settings": {"apiKeyHelper": ""}} if launch.credentials(settings) else {}
        if not policy.allows_everything:
            tools = [*_ASKING, *(["Bash"] if policy.may_run_commands else [])]
            # An `ask` rule beats any `allow`. An organisation's policy would void the managed list.
            ask = {"permissions": {"ask": [*tools, "mcp__*"]}}
            # In a sandbox of its own, it would run commands unasked.
            more = {"disableAllHooks": True, "sandbox": {"autoAllowBashIfSandboxed": False}}
            ours = launch.merged(ours, {"settings": more | ask}) | {
                "managedSettings": {"allowManagedPermissionRulesOnly": True, **ask},
                "tools": tools + _HARMLESS,
                "allowDangerouslySkipPermissions": False,
                # Or "@/any/file" in a prompt or an attached text is read in without asking.
                "verbatimPrompts": True,
            }
        if not settings.trust_workspace:
            ours |= {"settingSources": ["user"], "strictMcpConfig": True}
            texts = launch.instructions(settings, "CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md")
            params = launch.with_instructions(params, texts)
        if launch.credentials(settings):
            params = launch.without_variables(params, _OUR_SECRETS)
        options["options"] = launch.merged(settings.agent_config, ours)
        return params | {"_meta": {"claudeCode": options}}

    def provider(self, settings: Settings) -> str | None:
        return None if self._platforms(settings) or launch.has_endpoint(settings) else "anthropic"

    def modes(self, settings: Settings) -> Sequence[str]:
        everything = launch.policy(settings).allows_everything
        return ("default", "acceptEdits", "plan", *(["auto", "bypassPermissions"] * everything))

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter:
        return _Adapter(settings, emit, self, bool(self._ripgrep(settings)))


class _Adapter(launch.NamedAdapter):
    _held: Json | None = None  # Text that is Claude's own if the turn now fails.
    _id = ""

    def __init__(
        self, settings: Settings, emit: Callable[[Json], None], runtime: Claude, filters: bool
    ) -> None:
        super().__init__(settings, emit, runtime)
        self._filters = filters  # Whether its searches go through our ripgrep.

    def opened(self, result: Json) -> None:
        self._id = result.get("sessionId", "")

    async def set_up(self, session: AgentSession, params: Json) -> None:
        await super().set_up(session, params)
        self._id = self._id or params.get("sessionId", "")

    def prompt(self, blocks: list[Json]) -> list[Json]:
        refuse_binary(blocks, "claude", but="application/pdf")
        self._held = None
        return blocks

    def update(self, update: Json) -> None:
        if update.get("sessionUpdate") == "_claude/sdkMessage":
            retry = update["message"]
            # A login is refreshed on the first refusal. A bad key would be tried for minutes.
            if retry.get("error_status") == 401 and retry.get("attempt", 0) > 1:
                raise AuthRequired("the model's provider refused the key or login", 401)
            cause = retry.get("error_status") or retry.get("error")
            return self.emit(notice(f"retrying the model after a failure ({cause})"))
        if "content" in update:
            self._release()
        if dig(update, "_meta", "claudeCode", "toolName") == "NotebookEdit" and "kind" in update:
            update["kind"] = "edit"
        if _calls_an_old_file_new(update):
            del update["content"]  # The true diff follows, in the request and with the result.
        if _FAILURE.match(said(update)):
            self._held = update
        else:
            self.emit(update)

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        if request.name == "NotebookEdit":
            return with_kind(request, "edit")
        if request.kind in READING and request.paths and all(map(self._is_saved, request.paths)):
            return None
        if request.name == "Grep" and self._filters:
            return None if await ripgrep.makes_safe(self.settings, request) else request
        return request

    async def refused(self, request: PermissionRequest) -> str:
        return launch.refusal(request)  # Its model is shown an error, but no word of a rejection.

    def _is_saved(self, path: str) -> bool:
        """Whether this holds a long result of this session, or the output of a background job."""
        if not path.startswith("/") or "\0" in path or ".." in path.split("/"):
            return False
        return Path(os.path.realpath(path)).parts[-3:-1] in [
            (self._id, "tool-results"),
            (self._id, "tasks"),
        ]

    def answer(self, reply: Json | HarnessError) -> Json | HarnessError:
        if isinstance(reply, dict):
            self._release()
        elif isinstance(reply, AgentError) and dig(reply.data, "errorKind") == "max_output_tokens":
            return {"stopReason": "max_tokens"}
        return reply

    def _release(self) -> None:
        if held := self._held:
            self._held = None
            self.emit(held)


def _calls_an_old_file_new(update: Json) -> bool:
    """Before a `Write` has run, Claude shows the file as new without looking."""
    about, diff = dig(update, "_meta", "claudeCode") or {}, dig(update, "content", 0) or {}
    is_guess = about.get("toolName") == "Write" and "toolResponse" not in about
    return is_guess and diff.get("type") == "diff" and os.path.exists(diff["path"])
