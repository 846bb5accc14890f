"""Claude, through npm `@agentclientprotocol/claude-agent-acp`."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import attrs

from .._transport.child import Command
from .._util.aliases import Json
from .._values.errors import AgentError, AuthRequired, HarnessError
from .._values.settings import Settings
from . import launch
from .base import Adapter
from .updates import dig, notice, refuse_binary, said

_ASKING = ["Read", "Glob", "Grep", "Write", "Edit", "NotebookEdit", "WebFetch", "WebSearch"]
_HARMLESS = ["TaskCreate", "TaskUpdate", "TaskList", "TaskGet", "AskUserQuestion"]
_FAILURE = re.compile(r"API Error: |Failed to authenticate|Invalid API key|Not logged in")


class Claude(launch.NamedRuntime):
    id = "claude"
    program = "claude-agent-acp"
    package = "@agentclientprotocol/claude-agent-acp"
    folder_variables = ("CLAUDE_CONFIG_DIR",)
    login_variables = (
        *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"),
        "CLAUDE_CODE_OAUTH_TOKEN",
    )
    mcp_is_per_session = True
    message_ids_are_unique = False

    @asynccontextmanager
    async def connect(self, settings: Settings) -> AsyncIterator[Command]:
        env = self.environment(settings) | {
            "DISABLE_AUTOUPDATER": "1",
            "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
        }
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
        folder = self.folder(settings, "CLAUDE_CONFIG_DIR", ".claude")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        needs = self.needs(settings, write=[folder])
        yield attrs.evolve(self.command(settings, env), needs=needs)

    def session_params(self, settings: Settings, params: Json) -> Json:
        policy = launch.policy(settings)
        options: Json = {"emitRawSDKMessages": [{"type": "system", "subtype": "api_retry"}]}
        ours: Json = {"settings": {"apiKeyHelper": ""}} if launch.credentials(settings) else {}
        if not policy.allows_everything:
            tools = [*_ASKING, *(["Bash"] if policy.may_run_commands else [])]
            # An `ask` rule beats any `allow`. An organisation's policy would void the managed list.
            ask = {"permissions": {"ask": [*tools, "mcp__*"]}}
            ours = launch.merged(ours, {"settings": {"disableAllHooks": True, **ask}}) | {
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
        options["options"] = launch.merged(settings.agent_config, ours)
        return params | {"_meta": {"claudeCode": options}}

    def provider(self, settings: Settings) -> str | None:
        elsewhere = any(name.startswith("CLAUDE_CODE_USE_") for name in settings.env)
        return None if elsewhere or launch.has_endpoint(settings) else "anthropic"

    def modes(self, settings: Settings) -> Sequence[str]:
        everything = launch.policy(settings).allows_everything
        return ("default", "acceptEdits", "plan", *(["auto", "bypassPermissions"] * everything))

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter:
        return _Adapter(emit)


class _Adapter(Adapter):
    _held: Json | None = None  # Text that is Claude's own if the turn now fails.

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
        if _FAILURE.match(said(update)):
            self._held = update
        else:
            self.emit(update)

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
