"""The settings of a client or of one of its views, and which of them fix a process."""

import functools
from pathlib import Path
from typing import NamedTuple, TypeAlias

import attrs

from .. import _sandbox
from .._agents.base import Runtime
from .._host.mcp import McpServers
from .._values.policy import Policy
from .._values.secrets import Secrets
from .._values.settings import Settings

Selection: TypeAlias = tuple[str | None, str | None, str | None]
"""A turn's own provider, model and mode."""

NO_SELECTION: Selection = (None, None, None)

# Each turn takes these from its own view. Anything else may have gone into the agent's launch.
_OF_THE_TURN = ("timeout", "idle_timeout", "cancel_grace", "observer", "permissions", "on_question")
_FIXED = [name for name in attrs.fields_dict(Settings) if name not in _OF_THE_TURN]


class View:
    """Views are equal if one process can serve both. The engine keeps no list of them.

    One that is made for a principal's own store has the user's view as its `origin`.
    """

    def __init__(self, runtime: Runtime, settings: Settings, origin: "View | None" = None) -> None:
        runtime.check(settings)
        self.runtime = runtime
        self.settings = settings
        self._origin = origin
        self.workspace = str(settings.workspace)
        self.cwd = settings.agent_workspace or self.workspace
        policy = Policy.of(settings.permissions)
        # An agent is launched for a callback, but not for any one in particular.
        base = "callback" if callable(policy.base) else policy.base
        hooks = (base, policy.allow, policy.deny, bool(settings.on_question))
        self._fixed = (*hooks, *(getattr(settings, name) for name in _FIXED))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, View) and self._fixed == other._fixed

    def __hash__(self) -> int:
        return hash((self.workspace, self.settings.model))

    @property
    def origin(self) -> "View":
        return self._origin or self

    def with_own_store(self, folder: Path | None) -> "View":
        """With None, for a principal who stays in the shared store and must reach no other."""
        if not folder:
            return View(self.runtime, _sandbox.apart(self.settings, None), self)
        return View(self.runtime, self.runtime.with_own_store(self.settings, folder), self)

    @functools.cached_property
    def secrets(self) -> Secrets:
        secrets = Secrets(self.settings)
        secrets.add(*self.runtime.secrets)
        return secrets

    def check_servers(self) -> None:
        """Raise now what the first session would, for a bad tool or a missing extra."""
        McpServers(self.settings, self.secrets, lambda job: None)

    @property
    def seats(self) -> int:
        """How many sessions a process holds."""
        # A tool call must be traced to its session, and only the process would tell.
        alone = self.settings.tools and self.runtime.mcp_is_per_session is not True
        return 1 if alone else self.settings.pool.sessions_per_process

    def process_key(self, principal: str | None, selection: Selection) -> "ProcessKey":
        runtime, settings, (_, model, _) = self.runtime, self.settings, selection
        relaunch = model not in (None, settings.model) and runtime.needs_relaunch_for_model(
            settings
        )
        per_session = runtime.mcp_is_per_session
        servers_leak = per_session is False or (
            per_session is None and (settings.mcp_auth or settings.tools)
        )
        alone = servers_leak or self._origin or runtime.needs_own_store(settings)
        return ProcessKey(self, model if relaunch else None, (principal,) if alone else ())


class ProcessKey(NamedTuple):
    """Sessions share a process only if their keys are equal."""

    view: View
    model: str | None = None  # A turn's own, where a process must be started with it.
    tenant: tuple[str | None, ...] = ()  # The one principal whom it serves. Empty for anyone.
