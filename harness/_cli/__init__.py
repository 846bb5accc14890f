"""The `acp-harness` command.

Each subcommand is the module of its name, imported only when it is chosen. It has
`add_arguments(parser)`, and `async def run(args)`, which returns the exit status.
"""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

import trio

from .. import HarnessError, __version__
from .status import Complaints, Status, complain, status_of

COMMANDS = {
    "run": "send one prompt and print the answer",
    "chat": "talk with an agent",
    "sessions": "list, close and delete named sessions",
    "doctor": "check which agents are installed and working",
    "serve": "offer an agent over HTTP",
    "demo": "take a tour, with no key and no network",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="acp-harness", description="Drive coding agents over the Agent Client Protocol."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f".{name}", __name__)
            module.add_arguments(command)
    args = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.lastResort = Complaints(logging.WARNING)
    try:
        status: int = trio.run(module.run, args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would fail again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (HarnessError, ValueError, OSError) as error:
        complain(error)
        return status_of(error)
    return status
