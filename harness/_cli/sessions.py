"""`acp-harness sessions`: the names that `run` and `chat` have left in a workspace."""

import argparse
import json

import attrs

from .. import Client, Operation, Pool, SessionLost, open_client
from .._util import own_files
from . import arguments
from .status import Status
from .text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    listing = actions.add_parser("list", help="list the names, without starting the agent")
    listing.add_argument("--all", action="store_true", help="add the agent's other conversations")
    listing.add_argument("--format", choices=("text", "json"), default="text")
    closing = actions.add_parser("close", help="forget a name; the agent keeps its conversation")
    closing.add_argument("name", metavar="NAME")
    deleting = actions.add_parser("delete", help="forget a name and delete its conversation")
    deleting.add_argument("name", metavar="NAME", help="or a conversation's id")
    for each, action in ((listing, _list), (closing, _close), (deleting, _delete)):
        each.set_defaults(action=action)
        arguments.add_agent(each)


async def run(args: argparse.Namespace) -> int:
    loaded = arguments.load(args, state_dir=own_files.state_folder())
    assert loaded.agent
    async with open_client(loaded.agent, loaded.settings, pool=Pool()) as client:
        await args.action(client, await client.sessions.names(), args)
    return Status.OK


@attrs.frozen
class _Row:
    name: str | None
    id: str
    updated_at: str | None = None
    title: str | None = None


async def _list(client: Client, names: dict[str, str], args: argparse.Namespace) -> None:
    rows = {id: _Row(name, id) for name, id in names.items()}
    for stored in await client.sessions.list() if args.all else ():
        name = rows[stored.id].name if stored.id in rows else None
        rows[stored.id] = _Row(name, stored.id, stored.updated_at, stored.title)
    if args.format == "json":
        for row in rows.values():
            print(json.dumps(attrs.asdict(row)))
    else:
        columns = 4 if args.all else 2
        print(table([attrs.astuple(row)[:columns] for row in rows.values()]), end="")


async def _close(client: Client, names: dict[str, str], args: argparse.Namespace) -> None:
    if args.name not in names:
        raise _no_session(client, args.name)
    await client.sessions.close(args.name)


async def _delete(client: Client, names: dict[str, str], args: argparse.Namespace) -> None:
    id = names.get(args.name, args.name)
    # Some agents report success for an id that they have never seen.
    must_look = id not in names.values() and await client.sessions.supports(Operation.LIST)
    if must_look and id not in (stored.id for stored in await client.sessions.list()):
        raise _no_session(client, args.name)
    await client.sessions.delete(id)


def _no_session(client: Client, name: str) -> SessionLost:
    return SessionLost(
        f"{client.runtime_id} has no session {name!r} in {client.settings.workspace}: "
        "see `acp-harness sessions list`"
    )
