"""The config that holds Codex to a policy, over whatever else it is told."""

import os
from pathlib import Path

import attrs

from .. import _sandbox
from .._sandbox.plan import Plan
from .._sandbox.reach import Reach
from .._transport.child import Command
from .._util.aliases import Json
from .._values.sandbox import Sandbox
from .._values.settings import Settings
from . import launch
from .codex_home import UserFolder

# A conversation remembers its profile, and does not resume under a config that lacks it unless
# that config names another.
NO_PROFILE: Json = {"default_permissions": ":danger-full-access"}

_PROFILE = "acp-harness"
_KEPT_BY_CODEX = (".git", ".codex", ".agents", ".aws")
_UNASKED = (
    *("apps", "plugins", "goals", "image_generation", "memories", "skill_mcp_dependency_install"),
    *("multi_agent", "multi_agent_v2", "artifact", "config_tools"),
    "hooks",  # One can answer a request in our place.
    "unified_exec_tty",  # What is typed into an allowed program is not judged.
)


def config(settings: Settings, adapter: Command, user: UserFolder, scratch: Path) -> Json:
    """`scratch` is a folder that its commands may have to themselves."""
    policy, backend = launch.policy(settings), _sandbox.backend(settings)
    is_confined = bool(backend) or (policy.guards_paths and settings.sandbox is not False)
    limits: Json = {
        "approvals_reviewer": "user",
        "allow_login_shell": False,  # A profile could put other programs on PATH.
        "web_search": "disabled",  # The provider runs it, unasked.
        "agents": {"enabled": False},
        "features": dict.fromkeys(_UNASKED, False),
    }
    if policy.denied_reads or not is_confined:
        limits["features"]["view_image"] = False  # It reads unasked.

    # Its sandbox nests only in bubblewrap, where it still keeps programs from Codex's own folder.
    nests = backend and backend.name == "bubblewrap" and policy.may_run_programs
    if not (nests if backend else is_confined):
        return limits | NO_PROFILE
    reach = _reach(settings, adapter, user)
    git = str(settings.workspace / ".git")  # Which it keeps from changes, unless it is named.
    rules = reach.rules() | {git: reach.access(git)}
    paths = {path: access.name.lower() for path, access in rules.items() if os.path.exists(path)}
    if backend:
        paths = {path: access for path, access in paths.items() if access == "write"}
        paths |= {str(user.own.resolve()): "read"} if user.own else {}
        paths |= {":root": "read"} | ({} if reach.access("/tmp") else {"/tmp": "write"})
    else:
        paths |= {":minimal": "read", str(scratch): "write"}
        places = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(scratch / ".cache")}
        limits["shell_environment_policy"] = {"set": places}
    # In a folder that it may change, it would mount over these even if they are missing. Then
    # two commands at once can fail, as one removes the other's mount points.
    folders = [path for path, access in paths.items() if access == "write" and os.path.isdir(path)]
    kept = (f"{folder}/{name}" for folder in folders for name in _KEPT_BY_CODEX)
    paths |= {path: "write" for path in kept if not os.path.lexists(path)}
    paths |= {str(user.path): "read"} | dict.fromkeys(user.private_patterns(), "none")
    profile = {"filesystem": paths, "network": {"enabled": policy.may_run_programs}}
    return limits | {"default_permissions": _PROFILE, "permissions": {_PROFILE: profile}}


def _reach(settings: Settings, adapter: Command, user: UserFolder) -> Reach:
    """What our own sandbox would let a command touch."""
    plan = Plan(settings, hides=True)
    plan.add(attrs.evolve(adapter, needs=Sandbox(read=user.skills)))
    return plan.finish()
