"""A client's named sessions, and the conversations that its agent keeps."""

import builtins
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._acp import messages
from .._engine.conversation import require
from .._engine.core import Engine
from .._engine.errand import Errand
from .._engine.names import Key
from .._engine.process import AgentProcess
from .._util import checks
from .._values.errors import LimitExceeded, SessionBusy, SessionLost
from .._values.events import Event, Failed, UserText
from .._values.info import Operation, Session, StoredSession
from .._values.limits import LIST_PAGES


class Sessions:
    """`client.sessions`. Names belong to their `principal`.

    A method that the agent does not offer raises `UnsupportedOperation`, and sends nothing.
    Cancelling one frees the caller at once, while what the agent has begun is seen through.
    """

    def __init__(self, engine: Engine, scope: str) -> None:
        self._engine = engine
        self._scope = scope

    async def supports(self, operation: Operation, *, principal: str | None = None) -> bool:
        """Whether the agent offers an operation, which is the same for every principal."""
        operation = Operation(operation)
        checks.principal(principal)
        async with borrow(self._engine) as process:
            return (await process.started()).offers(operation)

    def opened(self, *, principal: str | None = None) -> builtins.list[Session]:
        """The sessions that are open in this client, by name. This starts no agent."""
        owner = (self._scope, checks.principal(principal))
        actors = [actor for key, actor in self._engine.named.items() if key[:2] == owner]
        sessions = filter(None, (actor.conversation.describe() for actor in actors))
        return sorted(sessions, key=lambda session: session.name)

    async def names(self, *, principal: str | None = None) -> dict[str, str]:
        """Each name that a turn would continue, and its conversation's id. This starts no agent.

        With `state_dir`, the names that earlier programs left are here too.
        """
        owner = (self._scope, checks.principal(principal))
        known, _ = await self._known()
        return dict(sorted((key.name or "", id) for key, id in known.items() if key[:2] == owner))

    async def list(self, *, principal: str | None = None) -> builtins.list[StoredSession]:
        """The workspace's stored conversations, except those under another principal's names."""
        owner = (self._scope, checks.principal(principal))
        found: dict[str, StoredSession] = {}
        cursors: set[str] = set()
        params = {"cwd": self._engine.services.workspace}
        async with borrow(self._engine, Operation.LIST) as process:
            while True:
                page = messages.read(await process.request(Operation.LIST, params), messages.Page)
                for each in page.sessions:
                    stored = StoredSession(each.session_id, each.title, each.updated_at)
                    found.setdefault(stored.id, stored)
                if not page.next_cursor or page.next_cursor in cursors:
                    break
                if len(cursors) >= LIST_PAGES:
                    raise LimitExceeded(f"the agent's session list has over {LIST_PAGES} pages")
                cursors.add(page.next_cursor)
                params["cursor"] = page.next_cursor
        known, _ = await self._known()
        hidden = {id for key, id in known.items() if key[:2] != owner}
        return [stored for stored in found.values() if stored.id not in hidden]

    async def load(
        self, name: str, id: str, *, principal: str | None = None
    ) -> builtins.list[Event | UserText]:
        """Open a stored conversation under a name, and return the history that the agent replays.

        Raises:
            SessionBusy: The name holds another conversation, or this one has another name.
        """
        errand = await self._run(name, principal, Operation.LOAD, checks.word(id, "id"))
        return builtins.list(errand.events)

    async def resume(self, name: str, id: str, *, principal: str | None = None) -> Session:
        """As `load`, but the agent replays nothing."""
        errand = await self._run(name, principal, Operation.RESUME, checks.word(id, "id"))
        return errand.session

    async def fork(self, name: str, new_name: str, *, principal: str | None = None) -> Session:
        """Copy a session's conversation, as it stands after the turns in its line, to a new name.

        Raises:
            SessionLost: `name` has no conversation.
            SessionBusy: `new_name` has one.
        """
        names = await self.names(principal=principal)
        if checks.session_name(new_name) in names or new_name == name:
            raise SessionBusy(f"session {new_name!r} holds a conversation: close it first")
        if name not in names and self._key(name, principal) not in self._engine.named:
            raise SessionLost(f"there is no session {name!r} to fork")
        id = (await self._run(name, principal, Operation.FORK)).forked_id
        way = Operation.RESUME if await self.supports(Operation.RESUME) else Operation.LOAD
        return (await self._run(new_name, principal, way, id)).session

    async def delete(self, id: str, *, principal: str | None = None) -> None:
        """Delete a stored conversation, first closing the session that has it.

        Raises:
            SessionBusy: Another principal or another program has it under a name.
        """
        checks.word(id, "id")
        owner = (self._scope, checks.principal(principal))
        async with borrow(self._engine, Operation.DELETE) as process:
            known, open_elsewhere = await self._known()
            keys = [key for key, held in known.items() if held == id]
            if id in open_elsewhere or any(key[:2] != owner for key in keys):
                raise SessionBusy(f"conversation {id!r} is open under another name")
            for key in keys:
                await self._engine.close_session(key)
            await process.request(Operation.DELETE, {"sessionId": id})

    async def close(self, name: str, *, principal: str | None = None) -> None:
        """Close a session and forget its name. This succeeds whether or not the name is in use.

        Its turns, running and waiting, fail at once with `TurnCancelled`. The agent keeps the
        conversation, and the name's next turn starts a new one.
        """
        key = self._key(name, principal)
        if not self._engine.closed:
            await self._engine.close_session(key)

    def _key(self, name: str, principal: str | None) -> Key:
        return Key(self._scope, checks.principal(principal), checks.session_name(name))

    async def _known(self) -> tuple[dict[Key, str], set[str]]:
        """Each name's conversation, and the conversations that other programs have open."""
        self._engine.check_open()
        rows = await self._engine.store.rows() if self._engine.store else []
        known = {Key(scope, principal, name): id for scope, principal, name, id, _ in rows}
        for key, actor in self._engine.named.items():
            if actor.conversation.id:
                known[key] = actor.conversation.id
        return known, {id for *_, id, elsewhere in rows if elsewhere}

    async def _run(
        self, name: str, principal: str | None, operation: Operation | None, id: str | None = None
    ) -> Errand:
        key = self._key(name, principal)
        self._engine.check_open()
        errand = Errand(self._engine.services.settings.timeout, operation, id)
        try:
            self._engine.submit(key, errand)
            await errand.finished()
        finally:
            errand.cancel()
        if isinstance(errand.outcome, Failed):
            raise errand.outcome.cause
        return errand


@asynccontextmanager
async def borrow(engine: Engine, needs: Operation | None = None) -> AsyncIterator[AgentProcess]:
    """A started process, for a call that belongs to no session."""
    engine.check_open()
    with engine.pool.borrow() as process:
        offered = await process.started()
        if needs:
            require(engine.services, offered, needs)
        yield process
