"""When a principal needs a store of their own on a named agent, and how it is told of one."""

import abc
from collections.abc import Iterable
from contextlib import suppress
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


def own_file(store: Path, name: str) -> Path:
    """A file in a store for us to open. A link there could lead to another principal's."""
    if (path := stores.place_in(store, name)).is_symlink():
        path.unlink(missing_ok=True)
    return path


def lend(theirs: Path, store: Path, folder: str, patterns: Iterable[str]) -> list[Path]:
    """Link from a folder of a store to those of the user's files that match, and return those."""
    for path in (found := matching(theirs, patterns)):
        link(stores.place_in(store, folder / path.relative_to(theirs)), path)
    return found


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def link(path: Path, target: Path) -> None:
    """In place of any file that is there, so that the user's later changes show."""
    if not path.is_symlink() or path.readlink() != target:
        with suppress(OSError):  # It is a folder of their own, or another process was quicker.
            path.unlink(missing_ok=True)
            path.symlink_to(target)


def _stays_in_the_workspace(rule: Rule, settings: Settings) -> bool:
    if rule.path:
        return not rule.path.startswith(("/", "~")) and ".." not in rule.path
    # A server that the agent starts can read whatever the agent can.
    remote = [server.name for server in settings.mcp_servers if isinstance(server, HttpServer)]
    return rule.server in remote
