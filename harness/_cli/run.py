"""`acp-harness run`: one turn."""

import argparse
import signal
import sys

import trio

from .. import MESSAGE_BYTES, open_client
from .._util import checks
from . import arguments
from .status import complain, quit_signals, report
from .views import Answer, Goose, JsonLines, View, show_turn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="*", metavar="PROMPT", help="default: standard input, which '-' also adds"
    )
    parser.add_argument("--format", choices=("text", "json", "goose"), default="text")
    arguments.add_session(parser)
    arguments.add_agent(parser)
    arguments.add_turn_settings(parser)


async def run(args: argparse.Namespace) -> int:
    agent, settings = arguments.for_session(args)
    texts = _texts(args.prompt)
    with trio.open_signal_receiver(signal.SIGINT, *quit_signals()) as signals:
        state_dir = settings.state_dir if args.session else None
        async with open_client(agent, settings, state_dir=state_dir) as client:
            prompt = client.prompt().session(args.session) if args.session else client.prompt()
            for text in texts:
                prompt = prompt.user(text)
            turn, received = await show_turn(prompt, _view(args.format, client.runtime_id), signals)
            for notice in client.notices():
                complain(f"{notice.severity}: {notice.text}")
            return 128 + received if received else report(turn)


def _texts(words: list[str]) -> list[str]:
    texts = [" ".join(word for word in words if word != "-")]
    if "-" in words or not (words or sys.stdin.isatty()):
        texts.append(_read_stdin())
    if not any(text.strip() for text in texts):
        raise ValueError("the prompt is empty: give it as an argument or on standard input")
    return [checks.text(text, "the prompt") for text in texts]


def _read_stdin() -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read(MESSAGE_BYTES + 1)
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8: save it in that encoding") from None
    if "\0" in text:
        raise ValueError("standard input has NUL bytes, as UTF-16 does: save it as UTF-8 text")
    if len(text) > MESSAGE_BYTES:
        raise ValueError(f"standard input is over {MESSAGE_BYTES // 2**20} MiB, a prompt's limit")
    return text


def _view(format: str, runtime_id: str) -> View:
    if format == "json":
        return JsonLines()
    if format == "goose":
        return Goose(runtime_id)
    if not sys.stdout.isatty():
        return Answer()
    from .terminal import Terminal

    return Terminal()
