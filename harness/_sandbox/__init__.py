"""Holds an agent, and the commands that we run for it, to its policy by the kernel.

`plan.py` makes one description of what a process may touch, a `Reach`, and a back end turns that
into the way to start the process.
"""

import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import attrs
import trio

from .._transport.child import ChildLink, Command, Confined, open_child
from .._values.errors import AgentUnavailable
from .._values.policy import Policy
from .._values.sandbox import Partition, Sandbox
from .._values.settings import Settings
from . import home
from .backends import Backend, available
from .plan import Plan
from .reach import Access, Reach

__all__ = [
    "Backend",
    "apart",
    "backend",
    "confined",
    "describe",
    "may_touch",
    "open_confined",
    "require",
]

logger = logging.getLogger("harness")

# Codex's own sandbox makes these in the workspace, and leaves them if a command is killed.
_MOUNT_POINTS = (".agents", ".aws", ".codex", ".git")


def backend(settings: Settings) -> Backend | None:
    """The back end that confines an agent under these settings, or None if it runs unconfined."""
    return available() if _is_wanted(settings) else None


def require(settings: Settings, what: str, otherwise: str) -> None:
    """Refuse `what`, which rests on the sandbox alone, if one is wanted and none works."""
    if _is_wanted(settings) and not available():
        raise AgentUnavailable(
            f"{what} needs a sandbox, and none works here: install bubblewrap or use Linux 6.2 or "
            f"later with Landlock, {otherwise}or set sandbox=False (--no-sandbox) to run it "
            "unconfined"
        )


def describe(settings: Settings) -> str:
    """What is in force under these settings, in words."""
    if found := backend(settings):
        return f"{found.name}; the network is not confined"
    if _is_wanted(settings):
        return "none works here, so only the agent's own settings hold it: install bubblewrap"
    return "off" if settings.sandbox is False else "off under these settings, unless asked for"


def apart(
    settings: Settings, own: Path | None, hidden: Iterable[Path] = (), home: Path | None = None
) -> Settings:
    """The same settings in a `Partition`, unless they turn the sandbox off.

    To hide only the stores would not do: a command could change what another's process runs.
    """
    if settings.sandbox is False:
        return settings
    given = settings.sandbox if isinstance(settings.sandbox, Sandbox) else Sandbox()
    partition = Partition(read=given.read, write=given.write, own=own, hidden=hidden, home=home)
    return attrs.evolve(settings, sandbox=partition)


def may_touch(settings: Settings, path: str, *, change: bool) -> bool:
    """Whether a real path is in reach of the file access that we do for an agent."""
    if not backend(settings):
        return True
    return Plan(settings, hides=False).finish().access(path) >= Access.READ + change


@asynccontextmanager
async def confined(
    command: Command, settings: Settings, *, brief: bool = False
) -> AsyncIterator[Command]:
    """The command to start in place of this one. Leave the block once it has ended.

    `brief` says that it is one of an agent's commands, and no agent.
    """
    base = Policy.of(settings.permissions).base
    if isinstance(settings.sandbox, Partition):
        what = "keeping principals apart, where commands can run or the agent is unknown,"
        require(settings, what, "or use a named agent under 'read-only' or 'edit', ")
    elif base == "run":
        require(settings, "permissions='run'", "or allow commands by rule under 'edit', ")
    elif settings.sandbox is True or (settings.sandbox and not _by_default(settings)):
        require(settings, "the `sandbox` setting", "")
    mount_points = [settings.workspace / name for name in _MOUNT_POINTS]
    with _removed_if_unused(mount_points if _is_wanted(settings) and not brief else []):
        if not (found := backend(settings)):
            yield command
            return
        stack = ExitStack()
        try:
            yield await trio.to_thread.run_sync(_confine, command, settings, found, brief, stack)
        finally:
            with trio.CancelScope(shield=True):  # Only removes a folder.
                await trio.to_thread.run_sync(stack.close)


@asynccontextmanager
async def open_confined(
    command: Command, settings: Settings, mask: Callable[[str], str], *, brief: bool = False
) -> AsyncIterator[ChildLink]:
    """As `open_child`, in the sandbox that the settings call for."""
    async with (
        confined(command, settings, brief=brief) as command,
        open_child(command, mask) as link,
    ):
        yield link


def _is_wanted(settings: Settings) -> bool:
    return _by_default(settings) if settings.sandbox is None else bool(settings.sandbox)


def _by_default(settings: Settings) -> bool:
    return Policy.of(settings.permissions).guards_paths and not settings.agent_workspace


def _confine(
    command: Command, settings: Settings, found: Backend, brief: bool, stack: ExitStack
) -> Command:
    env = dict(command.env)
    if isinstance(settings.sandbox, Partition) and settings.sandbox.home:
        env["HOME"] = str(settings.sandbox.own)  # Even if its runtime does not pass `env` on.
    user = env.get("HOME") or os.path.expanduser("~")
    plan = Plan(settings, hides=found.hides, brief=brief)
    if not (command.needs or plan.own):  # It could not make these, beside what is out of reach.
        for folder in home.likely_folders(user, env, command.argv[0]):
            stack.enter_context(_removed_if_unused([Path(folder), *Path(folder).parents]))
            with suppress(OSError):
                os.makedirs(folder, 0o700)
    for path in command.needs.write if command.needs else ():
        if not path.suffix and not os.path.lexists(path):
            path.mkdir(0o700, parents=True, exist_ok=True)
    plan.add(command)
    for folder in plan.our_missing_folders():
        with suppress(OSError):  # Then neither can the agent.
            os.makedirs(folder, 0o700)
    reach = plan.finish()
    may_change = Policy.of(settings.permissions).may_change_files
    if may_change and plan.workspace_holds_ours and not (found.hides or brief):
        logger.warning(
            "%s holds our own config or state, so under Landlock the agent cannot add, remove or "
            "replace files beside them: move them out of it, or install bubblewrap",
            settings.workspace,
        )
    private = stack.enter_context(found.private_folder(reach, env.get("TMPDIR")))
    own = command.needs.write if command.needs else ()
    if not any(Path(env.get("TMPDIR", "")).is_relative_to(each) for each in own):
        env["TMPDIR"] = private
    if reach.stand_ins:  # The workspace is mounted apart from its repository.
        env["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
    env |= _private_caches(found, reach, user, env, private)
    how = stack.enter_context(
        found.confinement(reach, reach.resolve(command.cwd.absolute()), private)
    )
    return Confined(command.argv, env, command.cwd, command.needs, confinement=how)


def _private_caches(
    found: Backend, reach: Reach, user: str, env: dict[str, str], private: str
) -> dict[str, str]:
    """The variables for the caches that are out of reach."""
    places = {}
    cache = reach.resolve(os.path.abspath(home.path(user, env, ".cache")))
    if reach.access(cache) < Access.WRITE:
        places["XDG_CACHE_HOME"] = ours = f"{private}/.cache"
        for path, access in reach.rules().items():
            if access and os.path.dirname(path) == cache:  # Such as the agent's own.
                found.link(reach, f"{ours}/{os.path.basename(path)}", path)
    if reach.access(reach.resolve(os.path.abspath(f"{user}/.npm"))) < Access.WRITE:
        places["npm_config_cache"] = env.get("npm_config_cache", f"{private}/.npm")
    return places


@contextmanager
def _removed_if_unused(folders: list[Path]) -> Iterator[None]:
    """Remove those that are made during the block, and are empty after it."""
    missing = [each for each in folders if not os.path.lexists(each)]
    try:
        yield
    finally:
        for each in missing:
            with suppress(OSError):
                each.rmdir()
