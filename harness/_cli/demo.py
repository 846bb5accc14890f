"""`acp-harness demo`: a tour of turns and cancellation, which checks each thing that it shows."""

import argparse
import tempfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import psutil
import trio

from .. import (
    AGENTS,
    Client,
    Completed,
    Failed,
    HarnessError,
    Prompt,
    Text,
    TurnCancelled,
    TurnTimeout,
    open_client,
    testing,
)
from .._util.processes import is_alive
from .status import Status
from .text import BOLD, DIM, GREEN, printable, styled

_WORD = "marmalade"
_GREET = f"Remember the word {_WORD}, and say hello."
_RECALL = "What did I ask of you before?"
_THINK = "Think about it forever."
_CHATTER = "Talk without stopping."
_CHECK_IN = "Are you still with me?"

_GREETING = ["Hello! ", "This ", "answer ", "arrives ", "a ", "word ", "at ", "a ", "time."]
_THINKING = "Let me think..."
_BLAH = "blah "
_STILL_HERE = "Still here, and nothing of those turns came with me."

_PAUSE_SECONDS = 0.05
_TIMEOUT_SECONDS = 2
_PIECES_BEFORE_CANCEL = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--agent", choices=AGENTS, help="a real agent, on a scripted model")
    parser.add_argument("--executable", metavar="PATH", help="its program, if not on PATH")


async def run(args: argparse.Namespace) -> int:
    if args.executable and not args.agent:
        raise ValueError("--executable goes with --agent")
    with tempfile.TemporaryDirectory(prefix="acp-harness-") as name:
        folder = Path(name)
        opening = _real(args.agent, args.executable, folder) if args.agent else _scripted(folder)
        async with opening as client:
            await _tour(client)
            started = psutil.Process().children(recursive=True)
            _heading("6. Leave the client")
    left = [process.pid for process in started if is_alive(process)]
    _expect(bool(started) and not left, f"all {len(started)} of its processes are gone", left)
    return Status.OK


async def _tour(client: Client) -> None:
    info = await client.harness_info()
    who = f"{info.name} {info.version}" if info else client.runtime_id
    print(f"The agent is {printable(who)}, in a child process. No key or network is used.")
    session = client.prompt().session("tour")

    _heading("1. Stream a turn")
    pieces, outcome, _ = await _show(session, _GREET)
    streamed = len(pieces) > 1 and "".join(pieces) == "".join(_GREETING)
    _expect(
        streamed and isinstance(outcome, Completed), f"it came in {len(pieces)} pieces", outcome
    )

    _heading("2. Continue it by name")
    pieces, outcome, _ = await _show(session, _RECALL)
    _expect(_WORD in "".join(pieces), "the conversation was kept", outcome)

    _heading(f"3. Time one out after {_TIMEOUT_SECONDS} s")
    _, outcome, seconds = await _show(session.options(timeout=_TIMEOUT_SECONDS), _THINK)
    _expect(_failed(outcome, TurnTimeout), f"TurnTimeout after {seconds:.2f} s", outcome)

    _heading(f"4. Cancel one after {_PIECES_BEFORE_CANCEL} pieces")
    pieces, outcome, seconds = await _show(session, _CHATTER, cancel_at=_PIECES_BEFORE_CANCEL)
    stopped = _failed(outcome, TurnCancelled) and len(pieces) == _PIECES_BEFORE_CANCEL
    _expect(stopped, f"TurnCancelled was the next event, {seconds * 1000:.2f} ms later", outcome)

    _heading("5. The next turn is clean")
    pieces, outcome, _ = await _show(session, _CHECK_IN)
    clean = "".join(pieces) == _STILL_HERE and isinstance(outcome, Completed)
    _expect(clean, "it holds its own answer and nothing else", outcome)


async def _show(
    session: Prompt, text: str, cancel_at: int | None = None
) -> tuple[list[str], Completed | Failed | None, float]:
    """Print a turn. Returns its text, its end, and the seconds from its start or its cancel."""
    print(styled(f"   > {text}", DIM), end="\n   ", flush=True)
    pieces, since = [], trio.current_time()
    async with session.user(text).stream() as turn:
        async for event in turn:
            if isinstance(event, Text):
                pieces.append(event.text)
                print(printable(event.text), end="", flush=True)
                if len(pieces) == cancel_at:
                    since = trio.current_time()
                    turn.cancel()
        seconds = trio.current_time() - since
    print()
    return pieces, turn.outcome, seconds


def _heading(text: str) -> None:
    print(f"\n{styled(text, BOLD)}")


def _expect(holds: bool, claim: str, seen: object) -> None:
    if not holds:
        raise HarnessError(f"the demo went wrong. Expected: {claim}. Saw: {seen!r}")
    print(f"   {styled('ok', GREEN)}: {claim}")


def _failed(outcome: Completed | Failed | None, cause: type[HarnessError]) -> bool:
    return isinstance(outcome, Failed) and isinstance(outcome.cause, cause)


def _scripted(folder: Path) -> AbstractAsyncContextManager[Client]:
    say = testing.Say
    talks_on = testing.OnCancel([say("(This is sent after the cancel, and must not be shown.)")])
    agent = (
        testing.ScriptedAgent()
        .on(_GREET, *(say(piece, pause=_PAUSE_SECONDS) for piece in _GREETING))
        .on(_RECALL, say("You said: "), testing.Recall())
        .on(_THINK, talks_on, say(_THINKING), testing.Sleep())
        .on(_CHATTER, talks_on, say(_BLAH, repeat=float("inf"), pause=_PAUSE_SECONDS))
        .on(_CHECK_IN, say(_STILL_HERE))
    )
    return open_client(agent.command(folder), workspace=folder)


@asynccontextmanager
async def _real(agent: str, executable: str | None, folder: Path) -> AsyncIterator[Client]:
    try:
        from ..testing import ModelRequest, Reply, ScriptedModel, scratch_settings
    except ModuleNotFoundError as error:
        raise HarnessError(
            f"the scripted model needs {error.name}: pip install 'trio-acp-harness[testing]'"
        ) from None

    def recall(request: ModelRequest) -> Reply:
        return Reply(f"You said: {_GREET}" if _GREET in request.text else "I have no idea.")

    model = ScriptedModel()
    model.on(_GREET, Reply(_GREETING, pause=_PAUSE_SECONDS))
    model.on(_RECALL, recall)
    model.on(_THINK, Reply(_THINKING, hang=True))
    model.on(_CHATTER, Reply([_BLAH] * 10_000, pause=_PAUSE_SECONDS))
    model.on(_CHECK_IN, Reply(_STILL_HERE))
    (workspace := folder / "workspace").mkdir()
    async with model.serving():
        settings = scratch_settings(model, folder / "home")
        settings.update({"workspace": workspace, "executable": executable})
        async with open_client(agent, **settings) as client:
            yield client
