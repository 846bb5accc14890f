"""OpenCode 1 (npm `opencode-ai`) and 2 (npm `@opencode/cli`)."""

import json
import re
import shlex
import shutil
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import attrs
import trio

from .._host.calls import as_mcp_call, with_kind
from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AuthRequired, HarnessError
from .._values.policy import READING, PermissionRequest
from .._values.settings import Settings
from . import launch, logins
from .base import Adapter, AgentSession
from .updates import dig, plan, refuse_binary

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

# OpenCode asks only about a line in which it finds a command other than `cd`, so `cd . > FILE`
# would run unasked. This shell refuses the lines that could do something without one.
_SHELL = r"""#!/bin/sh
for line; do :; done
first=${line%%[!A-Za-z0-9_./-]*}
case ${line#"$first"} in " "*) ;; *) first= ;; esac
case $line in *[\<\>\$\`\[]* | *"(("*)
    case $first in "" | cd | chdir | pushd | popd | *-location | \
        if | for | while | until | case | select | function | time | coproc | \
        export | declare | typeset | readonly | local | unset | unsetenv)
        echo "Refused: start the line with a program, and use workdir in place of cd." >&2
        exit 126
    esac
esac
exec SHELL "$@"
"""

# Version 2 calls MCP tools from a script, and then asks about the script and not about the tool.
_DIRECT_MCP_PLUGIN = """export default {
  id: "acp-harness",
  server: async () => ({}),
  async setup(context) {
    await context.mcp.transform((servers) => {
      for (const [, server] of servers.list()) server.codemode = false
    })
  },
}
"""


class OpenCode(launch.NamedRuntime):
    id = program = "opencode"
    package = "opencode-ai"
    folder_variables = ("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR")
    login_variables = ("OPENCODE_API_KEY",)
    delivers_system_prompt = True
    mcp_is_per_session = False
    models_name_their_provider = True

    def logins(self, settings: Settings) -> Sequence[logins.Login]:
        return logins.COMMON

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
        with tempfile.TemporaryDirectory(prefix="acp-harness-") as folder:
            config = launch.merged(_config(settings, Path(folder)), _provider(settings))
            # OpenCode expands these two in the config's text, before it parses it.
            text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(config))
            command = self.command(settings, env | {"OPENCODE_CONFIG_CONTENT": text}, "acp")
            # Outside the workspace, so that nothing in it loads before `before_open` has looked.
            own = [self.xdg_folder(settings, each) for each in ("config", "data", "state", "cache")]
            for each in own:
                each.mkdir(0o700, parents=True, exist_ok=True)
            named = [Path(env[name]) for name in self.folder_variables if env.get(name)]
            needs = self.needs(settings, read=[Path(folder), *named], write=own)
            yield attrs.evolve(command, cwd=Path(folder), needs=needs)

    def before_open(self, settings: Settings, version: str) -> None:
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
        return _Adapter(settings, emit)


def _config(settings: Settings, folder: Path) -> Json:
    policy = launch.policy(settings)
    # The last rule that matches wins. An approved subagent would go by rules of its own.
    rules = {"*": "ask", "todowrite": "allow", "execute": "deny", "skill": "allow"}
    rules |= {"question": "allow" if settings.on_question else "deny"}
    rules |= {"task": "ask" if policy.allows_everything else "deny"}
    rules |= {"bash": "ask" if policy.may_run_commands else "deny"}
    config = {"autoupdate": False, "share": "disabled", **settings.agent_config}
    files = list(config.get("instructions", ()))
    if not settings.trust_workspace:
        config |= {"formatter": False, "lsp": False}  # Both run the project's own programs.
        files += launch.instruction_files(settings, "AGENTS.md", "CLAUDE.md")
    if settings.system_prompt:
        files.append(folder / "system-prompt.md")
        files[-1].write_bytes(settings.system_prompt.encode())
    if policy.may_run_commands and not policy.allows_everything:
        shell = folder / "sh"
        shell.write_text(_SHELL.replace("SHELL", shlex.quote(shutil.which("bash") or "/bin/sh")))
        shell.chmod(0o700)
        config["shell"] = str(shell)
    if settings.mcp_servers or settings.tools:
        (folder / "plugin").mkdir()
        (folder / "plugin/index.js").write_text(_DIRECT_MCP_PLUGIN)
        config["plugins"] = [*config.get("plugins", ()), str(folder / "plugin")]
    agents = {
        _MODES["build"]: {"mode": "primary", "permission": rules},
        _MODES["plan"]: {"mode": "primary", "permission": rules | {"edit": "deny", "bash": "deny"}},
    }
    return config | {
        "instructions": list(map(str, files)),
        "default_agent": _MODES["build"],
        "agent": {**config.get("agent", {}), **agents},
    }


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
    def __init__(self, settings: Settings, emit: Callable[[Json], None]) -> None:
        super().__init__(settings, emit)
        self._plans: set[str] = set()
        self._inputs: dict[str, Json] = {}
        self._started: defaultdict[str, trio.Event] = defaultdict(trio.Event)

    async def set_up(self, session: AgentSession, params: Json) -> None:
        # Version 2 offers a server's tools a moment after it answers, and sends no sign of it.
        if params["mcpServers"] and not session.version.startswith("1."):
            await trio.sleep(_MCP_SETTLE_SECONDS)

    def prompt(self, blocks: list[Json]) -> list[Json]:
        refuse_binary(blocks, "opencode", but="application/pdf")
        for of_last_turn in (self._plans, self._inputs, self._started):
            of_last_turn.clear()
        return super().prompt(blocks)

    def update(self, update: Json) -> None:
        if update.get("sessionUpdate") == "tool_call":
            update.setdefault("name", update.get("title"))  # Version 1 has it only there.
            # Some endpoints give every call the same id.
            self._plans.discard(update["toolCallId"])
            self._started.pop(update["toolCallId"], None)
            if update["name"] == "todowrite":
                self._plans.add(update["toolCallId"])
        if update.get("status") == "in_progress" and update.get("rawInput"):
            self._inputs[update["toolCallId"]] = update["rawInput"]
            self._started[update["toolCallId"]].set()
        elif update.get("status") in ("completed", "failed"):
            self._inputs.pop(update["toolCallId"], None)
        if update.get("toolCallId") not in self._plans:
            self.emit(update)
        elif update.get("status") == "completed":
            todos = dig(update, "rawOutput", "metadata", "todos")
            self.emit(plan(todos or dig(update, "rawInput", "todos") or ()))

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
        if kind == "read":
            names = ("AGENTS.md", "CLAUDE.md", "CONTEXT.md")
            return self.with_linked_instructions(with_kind(request, kind), *names)
        if kind:
            return with_kind(request, kind)
        return as_mcp_call(self.settings, with_kind(request, "other"), "{}_".format)
