"""`acp-harness chat`: a conversation on a terminal."""

import argparse
import math
import signal
import sys
from pathlib import Path

import attrs
import trio

from .. import (
    Agent,
    Client,
    PermissionRequest,
    Policy,
    Prompt,
    Settings,
    UnsupportedOperation,
    open_client,
    permits,
)
from .._util.groups import open_service_nursery
from . import arguments
from .status import Status, complain, quit_signals, report
from .terminal import Terminal
from .text import DIM, printable, styled
from .views import show_turn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_session(parser)
    arguments.add_agent(parser)
    arguments.add_turn_settings(parser)


async def run(args: argparse.Namespace) -> int:
    status: int = Status.OK

    async def quit_on_signal() -> None:
        nonlocal status
        status = 128 + await anext(signals)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(*quit_signals()) as signals:
        async with open_service_nursery() as nursery:
            nursery.start_soon(quit_on_signal)
            await _chat(args)
    return status


async def _chat(args: argparse.Namespace) -> None:
    # A person is there to stop a turn, and may be slow to answer a question.
    agent, settings = arguments.for_session(args, timeout=math.inf)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ValueError("chat needs a terminal: in a pipe or a script, use `acp-harness run`")
    terminal = Terminal()
    policy = _asking(settings, terminal)
    may_not_ask = not isinstance(agent, str) and not settings.agent_workspace
    if may_not_ask and settings.sandbox is None and Policy.of(settings.permissions).guards_paths:
        settings = attrs.evolve(settings, sandbox=True)  # Asking takes a callback, which has none.
    settings = attrs.evolve(settings, permissions=policy)
    try:
        await _talk(args, agent, attrs.evolve(settings, on_question=terminal.answer), terminal)
    except UnsupportedOperation as error:
        if error.method != "elicitation/create":
            raise
        await _talk(args, agent, settings, terminal)


async def _talk(
    args: argparse.Namespace, agent: Agent, settings: Settings, terminal: Terminal
) -> None:
    assert settings.state_dir
    history = settings.state_dir / "chat-history.v1"
    state_dir = settings.state_dir if args.session else None
    async with open_client(agent, settings, state_dir=state_dir) as client:
        name = args.session or "chat"
        session = await _open(client, name)
        hello = f"{session} in {settings.workspace}. Ctrl-C ends a turn, and Ctrl-D the chat."
        print(styled(printable(hello), DIM))
        # A second Ctrl-C that comes just as a turn ends must not end the chat.
        handler = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            await _converse(client, client.prompt().session(name), terminal, history)
        finally:
            signal.signal(signal.SIGINT, handler)


def _asking(settings: Settings, terminal: Terminal) -> Policy:
    """The same policy, except that the person decides what it neither allows nor denies."""
    policy = Policy.of(settings.permissions)

    async def decide(request: PermissionRequest) -> bool:
        return await permits(settings, request) or await terminal.ask(request)

    # Under "run", the sandbox decides, and could not be told of an answer.
    return policy if policy.base in ("run", "allow-all") else attrs.evolve(policy, base=decide)


async def _open(client: Client, name: str) -> str:
    """Start the agent, so that a failure shows before anything is typed. Returns a description."""
    continued = name in await client.sessions.names()
    model = (await client.open_session(name)).configuration.applied("model")
    who = f"{client.runtime_id} ({model})" if model else client.runtime_id
    return f"Continuing {name} with {who}" if continued else f"Talking with {who}"


async def _converse(client: Client, session: Prompt, terminal: Terminal, history: Path) -> None:
    from .keyboard import Keyboard  # Importing readline can write to the terminal.

    keyboard = Keyboard(history)
    told = set()
    while (line := await keyboard.read()) is not None:
        if not line.strip():
            continue
        try:
            prompt = session.user(line)
        except ValueError as error:
            complain(error)
            continue
        with trio.open_signal_receiver(signal.SIGINT) as signals:
            turn, interrupted = await show_turn(prompt, terminal, signals)
        for notice in client.notices():
            if notice not in told:
                told.add(notice)
                complain(f"{notice.severity}: {notice.text}")
        if interrupted:
            print(styled("Cancelled.", DIM))
        else:
            report(turn)
    print()
