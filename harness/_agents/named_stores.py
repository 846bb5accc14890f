"""When a principal needs a store of their own on a named agent, and how it is told of one."""

import abc
from pathlib import Path

import attrs

from .._values.policy import Policy, Rule
from .._values.sandbox import Sandbox
from .._values.servers import HttpServer
from .._values.settings import Settings
from . import stores
from .base import Runtime

_VARIABLE = "ACP_HARNESS_STORE"


class KnownStore(Runtime):
    """`connect` keeps the agent's conversations in `own_store(settings)`, where there is one."""

    @abc.abstractmethod
    def shared_store(self, settings: Settings) -> list[Path]:
        """All that holds the text of conversations, where the user's own agent keeps it."""

    def needs_own_store(self, settings: Settings) -> bool:
        policy, sandbox = Policy.of(settings.permissions), settings.sandbox
        reached = [settings.workspace]
        reached += [*sandbox.read, *sandbox.write] if isinstance(sandbox, Sandbox) else []
        return (
            policy.base not in ("read-only", "edit")
            or settings.trust_workspace
            or not all(_stays_in_the_workspace(rule, settings) for rule in policy.allow)
            or any(
                part.resolve().is_relative_to(path.resolve()) or path.is_relative_to(part.resolve())
                for part in self.shared_store(settings)
                for path in reached
            )
        )

    def with_own_store(self, settings: Settings, folder: Path) -> Settings:
        own = attrs.evolve(settings, env={**settings.env, _VARIABLE: str(folder)})
        return stores.kept_apart(own, folder, self.shared_store(settings))


def own_store(settings: Settings) -> Path | None:
    return Path(settings.env[_VARIABLE]) if _VARIABLE in settings.env else None


def _stays_in_the_workspace(rule: Rule, settings: Settings) -> bool:
    if rule.path:
        return not rule.path.startswith(("/", "~")) and ".." not in rule.path
    # A server that the agent starts can read whatever the agent can.
    remote = [server.name for server in settings.mcp_servers if isinstance(server, HttpServer)]
    return rule.server in remote
