"""The options that choose an agent and its settings, which the subcommands share."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

import attrs

from .. import Settings, checks, config
from ..config import Config
from ..runtimes import NAMED


def add_agent(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the agent")
    which = group.add_mutually_exclusive_group()
    which.add_argument("--agent", metavar="ID", help=f"one of {', '.join(NAMED)}")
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
    group.add_argument("--permissions", choices=config.PERMISSIONS, help="default: read-only")


def load(args: argparse.Namespace, *, need_agent: bool = True) -> Config:
    """The config file, if there is one, with the options laid over it. Raises `ValueError`."""
    names = ("workspace", "executable", "state_dir", "timeout", "model", "mode", "permissions")
    given: dict[str, Any] = {n: v for n in names if (v := getattr(args, n, None)) is not None}
    if "timeout" in given:
        given["timeout"] = config.duration(given["timeout"], "--timeout")
    if "executable" in given:
        [given["executable"]] = config.command([given["executable"]], Path.cwd())
    # Never a file from the workspace: it may be a stranger's, and a config can start commands.
    if args.config is not None or user_config().exists():
        loaded = config.load(user_config() if args.config is None else args.config, **given)
    else:
        loaded = Config(None, Settings(**given))

    agent: str | tuple[str, ...] | None = loaded.agent
    if args.command is not None:
        with config.within("--command"):
            agent = config.command(shlex.split(args.command), Path.cwd())
    elif args.agent is not None:
        agent = args.agent
    if isinstance(agent, str) and agent not in NAMED:
        source = "--agent" if args.agent is not None else loaded.path
        raise ValueError(f"{source}: {checks.unknown(agent, NAMED, 'agent')}")
    if agent is None and need_agent:
        raise ValueError(
            f"name an agent: --agent ID ({', '.join(NAMED)}), --command 'ARGV' or --config FILE"
        )
    return attrs.evolve(loaded, agent=agent)


def user_config() -> Path:
    return _user_folder("XDG_CONFIG_HOME", ".config") / "harness.toml"


def user_state() -> Path:
    return _user_folder("XDG_STATE_HOME", ".local/state")


def _user_folder(variable: str, default: str) -> Path:
    # The XDG specification has a relative path ignored. Here it would lead into the workspace.
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else Path.home() / default) / "acp-harness"


def _shown(path: Path) -> str:
    return str(path).replace("%", "%%")
