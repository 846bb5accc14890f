"""One file for each agent: how to launch it, and its quirks."""

import importlib
import os
from collections.abc import Sequence
from typing import TypeAlias

import trio

from .._transport.link import Transport
from .._util.aliases import StrPath
from .argv import ArgvRuntime
from .base import Runtime
from .remote import OverTransport, WebSocket, is_transport

Agent: TypeAlias = str | Sequence[StrPath] | Runtime | Transport | trio.abc.Stream
"""What `open_client` takes: a name, a command, a WebSocket's URL, a runtime or a transport."""

_NAMED = {
    "claude": "Claude",
    "codex": "Codex",
    "gemini": "Gemini",
    "goose": "Goose",
    "opencode": "OpenCode",
}  # Each is a class in the module of its name, imported when used.

AGENTS = tuple(_NAMED)
"""The agents known by name."""


def runtime_for(agent: Agent) -> Runtime:
    """The `Runtime` for whatever `open_client` takes. Raises `ValueError` for anything else."""
    if isinstance(agent, Runtime):
        return agent
    if isinstance(agent, str) and "://" in agent:  # Never shown: it may hold a token.
        if not agent.lower().startswith(("ws://", "wss://")):
            raise ValueError("a remote agent's URL must start with ws:// or wss://")
        return WebSocket(agent)
    if isinstance(agent, Sequence) and not isinstance(agent, str | bytes):
        return ArgvRuntime(agent)
    if not isinstance(agent, str) and is_transport(agent):
        return OverTransport(agent)
    if isinstance(agent, str) and agent in AGENTS:
        runtime: Runtime = getattr(importlib.import_module(f".{agent}", __name__), _NAMED[agent])()
        return runtime
    shown = repr(os.fspath(agent)) if isinstance(agent, str | os.PathLike) else type(agent).__name__
    raise ValueError(
        f"unknown agent {shown:.60}: use one of {', '.join(AGENTS)}, "
        "or give its command as a list, such as ['my-agent', '--acp']"
    )
