"""What is fixed for a client, and the few options that one turn may override."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
from attrs.converters import optional

from .._util import checks
from .._util.aliases import Duration, StrPath
from . import servers
from .keywords import OnUnsupported
from .observer import Observer
from .policy import Permissions, check_permissions
from .pool import Pool
from .provider import Provider, to_provider
from .questions import QuestionCallback
from .sandbox import Sandbox
from .servers import McpAuth, McpServer
from .tools import check_tools

_Field: TypeAlias = "attrs.Attribute[Any]"


# A converter for each field, so that its error names the field and type checkers see its input.
def _timeout(value: Duration) -> float:
    return checks.seconds(value, "timeout")


def _idle_timeout(value: Duration) -> float:
    return checks.seconds(value, "idle_timeout")


def _cancel_grace(value: Duration) -> float:
    return checks.seconds(value, "cancel_grace")


def _start_timeout(value: Duration) -> float:
    return checks.seconds(value, "start_timeout")


def _workspace(value: StrPath) -> Path:
    return checks.path(value, "workspace")


def _state_dir(value: StrPath) -> Path:
    return checks.path(value, "state_dir")


def _snapshot(value: Mapping[str, Any]) -> Mapping[str, Any]:
    # A running agent is known by its settings, so they must not change under it.
    return copy.deepcopy(dict(value)) if isinstance(value, Mapping) else value


def _is_hook(_: object, field: _Field, value: object) -> None:
    if value is not None and not callable(value):
        raise ValueError(f"{field.name} must be a function, not {type(value).__name__}")


@attrs.frozen(kw_only=True)
class Options:
    """Overrides for one turn. None leaves the client's setting in force.

    `provider` is an id only: an endpoint and its credentials are never per turn.
    """

    timeout: float | None = attrs.field(default=None, converter=optional(_timeout))
    idle_timeout: float | None = attrs.field(default=None, converter=optional(_idle_timeout))
    model: str | None = attrs.field(default=None, validator=checks.is_word)
    mode: str | None = attrs.field(default=None, validator=checks.is_word)
    provider: str | None = attrs.field(default=None, validator=checks.is_word)


@attrs.frozen(kw_only=True)
class Settings:
    """Everything that is fixed for a client. Durations are seconds or `timedelta`.

    Attributes:
        workspace: The folder that the agent works in.
        agent_workspace: That folder's path as the agent sees it, if it runs somewhere else.
        timeout: The limit for a turn: waiting, opening and running together.
        idle_timeout: Ends a turn whose agent is silent for this long, unless it waits on us.
        cancel_grace: How long an agent has to answer a cancelled prompt.
        start_timeout: How long an agent has for each step that is not a turn: starting,
            opening a session, changing an option.
        model: The model to use.
        mode: The agent's mode to use.
        provider: A provider's id, or a `Provider`. None uses the agent's own login.
        on_unsupported: What to do when the agent lacks the model, mode or provider.
        permissions: What the agent may do.
        sandbox: True or a `Sandbox` confines the agent, and False does not. With None, the
            policy decides.
        trust_workspace: Let the workspace's own agent plugins, hooks and MCP servers run.
        system_prompt: Standing instructions, added to the agent's own.
        mcp_servers: MCP servers for every session.
        mcp_auth: Gives each principal's credentials for an HTTP MCP server.
        tools: Python functions that the agent may call.
        on_question: Answers the agent's questions to the user.
        observer: Watches each turn, for traces and metrics.
        env: Added to the few variables that the agent inherits.
        executable: The agent's program, where it is not on PATH.
        agent_config: Settings in the agent's own terms.
        pool: The limits on processes and sessions.
        state_dir: Where session names are kept, so that they outlive the program.
    """

    workspace: Path = attrs.field(default=Path(), converter=_workspace)
    agent_workspace: str | None = attrs.field(default=None, validator=checks.is_word)
    timeout: float = attrs.field(default=300, converter=_timeout)
    idle_timeout: float | None = attrs.field(default=None, converter=optional(_idle_timeout))
    cancel_grace: float = attrs.field(default=5, converter=_cancel_grace)
    start_timeout: float = attrs.field(default=60, converter=_start_timeout)
    model: str | None = attrs.field(default=None, validator=checks.is_word)
    mode: str | None = attrs.field(default=None, validator=checks.is_word)
    provider: Provider | None = attrs.field(default=None, converter=to_provider)
    on_unsupported: OnUnsupported = "fail"
    permissions: Permissions = attrs.field(default="read-only", converter=check_permissions)
    sandbox: Sandbox | bool | None = None
    trust_workspace: bool = False
    system_prompt: str | None = attrs.field(default=None, validator=checks.is_word, repr=False)
    mcp_servers: tuple[McpServer, ...] = attrs.field(default=(), converter=servers.check_servers)
    mcp_auth: McpAuth | None = attrs.field(default=None, validator=_is_hook)
    tools: tuple[Callable[..., Any], ...] = attrs.field(default=(), converter=check_tools)
    on_question: QuestionCallback | None = attrs.field(default=None, validator=_is_hook)
    observer: Observer | None = attrs.field(default=None, validator=_is_hook)
    env: Mapping[str, str] = attrs.field(factory=dict, converter=servers.env, repr=False)
    executable: StrPath | None = None
    agent_config: Mapping[str, Any] = attrs.field(factory=dict, converter=_snapshot, repr=False)
    pool: Pool = attrs.Factory(Pool)
    state_dir: Path | None = attrs.field(default=None, converter=optional(_state_dir))

    def __attrs_post_init__(self) -> None:
        if not self.workspace.is_dir():
            raise ValueError(
                f"workspace {str(self.workspace)!r} is not a folder: "
                "create it, or name the folder that the agent should work in"
            )
        if self.agent_workspace and not self.agent_workspace.startswith("/"):
            raise ValueError(f"agent_workspace must be absolute, not {self.agent_workspace!r}")
        if self.on_unsupported not in ("fail", "warn", "ignore"):
            raise ValueError(
                f"on_unsupported must be 'fail', 'warn' or 'ignore', not {self.on_unsupported!r}"
            )
        for name, kind, wanted in [
            ("sandbox", Sandbox | bool | None, "True, False or a Sandbox"),
            ("trust_workspace", bool, "True or False"),
            ("executable", str | os.PathLike | None, "a path"),
            ("agent_config", Mapping, "a mapping"),
            ("pool", Pool, "a Pool"),
        ]:
            if not isinstance(value := getattr(self, name), kind):
                raise ValueError(f"{name} must be {wanted}, not {type(value).__name__}")

    @staticmethod
    def from_toml(path: StrPath) -> "Settings":
        """Read a config file. Its `agent`, `command` and `[http]` are for the command line.

        Raises:
            ValueError: It cannot be read, or is wrong. The message names the file and the key.
        """
        return Config.load(path).settings


@attrs.frozen
class Config:
    """All that a config file holds.

    Attributes:
        agent: An agent's name or its command, if there is either.
        settings: The settings.
        http: The `[http]` table as it was written, for `acp-harness serve` to check.
        path: The file, if there is one.
    """

    agent: str | tuple[str, ...] | None
    settings: Settings
    http: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    path: Path | None = None

    @staticmethod
    def load(
        path: StrPath, defaults: Mapping[str, Any] = {}, overrides: Mapping[str, Any] = {}
    ) -> "Config":
        """Read a config file, whose settings go over `defaults` and under `overrides`.

        Raises:
            ValueError: It cannot be read, or is wrong. The message names the file and the key.
        """
        from . import config

        file = Path(path).expanduser()
        agent, fields, http = config.read(file, overrides)
        with checks.within(str(file)):
            settings = Settings(**{**defaults, **fields})
        return Config(agent, attrs.evolve(settings, **overrides), http, file)
