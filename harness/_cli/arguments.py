"""The options that choose an agent and its settings, which the subcommands share."""

import argparse
import math
import shlex
from pathlib import Path
from typing import Any, get_args

import attrs

from .. import AGENTS, Agent, Config, Policy, Pool, Preset, Sandbox, Settings
from .._util import checks, own_files


def add_agent(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the agent")
    which = group.add_mutually_exclusive_group()
    which.add_argument("--agent", metavar="ID", help=f"one of {', '.join(AGENTS)}")
    which.add_argument("--command", metavar="ARGV", help="any ACP agent, quoted as for a shell")
    group.add_argument("--config", metavar="FILE", help=f"default: {_shown(user_config())}")
    group.add_argument("--workspace", metavar="DIR", help="default: the current folder")
    group.add_argument("--executable", metavar="PATH", help="the agent's program, if not on PATH")
    group.add_argument("--state-dir", metavar="DIR", help="where session names are kept")


def add_turn_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("its turns")
    group.add_argument("--timeout", metavar="TIME", help="such as 90, 30s or 10m; default: 5m")
    group.add_argument("--model")
    group.add_argument("--mode")
    group.add_argument("--permissions", choices=get_args(Preset), help="default: read-only")
    group = parser.add_argument_group("its sandbox")
    group.add_argument(
        "--sandbox",
        action=argparse.BooleanOptionalAction,
        help="default: on, unless the permissions are allow-all",
    )
    for access in ("read", "write"):
        group.add_argument(
            f"--sandbox-{access}",
            action="append",
            default=[],
            metavar="PATH",
            help=f"let the agent {access} this too; may be repeated",
        )


def add_session(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--session", metavar="NAME", help="continue the conversation of this name")


def for_session(args: argparse.Namespace, **defaults: Any) -> tuple[Agent, Settings]:
    """As `load`, for a command that has one session."""
    loaded = load(args, state_dir=own_files.state_folder(), **defaults)
    assert loaded.agent
    # One process is enough, and a person who comes back after hours expects the same conversation.
    settings = attrs.evolve(loaded.settings, pool=Pool(session_ttl=math.inf))
    if args.session is not None:
        checks.session_name(args.session)
    return loaded.agent, settings


def load(args: argparse.Namespace, *, need_agent: bool = True, **defaults: Any) -> Config:
    """The options, over the config file, over `defaults`. Raises `ValueError`."""
    names = ("workspace", "executable", "state_dir", "timeout", "model", "mode")
    given: dict[str, Any] = {n: v for n in names if (v := getattr(args, n, None)) is not None}
    if "timeout" in given:
        given["timeout"] = checks.seconds(given["timeout"], "--timeout")
    if "executable" in given:
        [given["executable"]] = checks.command([given["executable"]], Path.cwd())
    # Never a file from the workspace: it may be a stranger's, and a config can start commands.
    if args.config is not None or user_config().exists():
        loaded = Config.load(user_config() if args.config is None else args.config, defaults, given)
    else:
        loaded = Config(None, Settings(**defaults | given))

    agent: str | tuple[str, ...] | None = loaded.agent
    if args.command is not None:
        with checks.within("--command"):
            agent = checks.command(shlex.split(args.command), Path.cwd())
    elif args.agent is not None:
        agent = args.agent
    if isinstance(agent, str) and agent not in AGENTS:
        source = "--agent" if args.agent is not None else loaded.path
        raise ValueError(f"{source}: {checks.unknown(agent, AGENTS, 'agent')}")
    if agent is None and need_agent:
        raise ValueError(
            f"name an agent: --agent ID ({', '.join(AGENTS)}), --command 'ARGV' or --config FILE"
        )
    settings = loaded.settings
    if loaded.agent not in (None, agent):  # These two only make sense for the file's own agent.
        settings = attrs.evolve(settings, executable=given.get("executable"), agent_config={})
    if preset := getattr(args, "permissions", None):  # The file's rules still hold.
        policy = attrs.evolve(Policy.of(settings.permissions), base=preset)
        settings = attrs.evolve(settings, permissions=policy)
    settings = attrs.evolve(settings, sandbox=_sandbox(args, settings.sandbox))
    if settings.state_dir:  # Kept from the agent even by a command that then has no use for it.
        own_files.remember(settings.state_dir)
    return attrs.evolve(loaded, agent=agent, settings=settings)


def _sandbox(args: argparse.Namespace, in_file: Sandbox | bool | None) -> Sandbox | bool | None:
    wanted: bool | None = getattr(args, "sandbox", None)
    read, write = getattr(args, "sandbox_read", []), getattr(args, "sandbox_write", [])
    if read or write:
        if wanted is False:
            raise ValueError("--no-sandbox leaves nothing for --sandbox-read or -write to widen")
        wide = in_file if isinstance(in_file, Sandbox) else Sandbox()
        return Sandbox(read=[*wide.read, *read], write=[*wide.write, *write])
    return in_file if wanted is None or (wanted and in_file) else wanted


def user_config() -> Path:
    return own_files.config_folder() / "harness.toml"


def _shown(path: Path) -> str:
    return str(path).replace("%", "%%")
