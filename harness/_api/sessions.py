"""A client's named sessions, and the conversations that its agent keeps."""

import builtins

import trio

from .._acp import messages
from .._engine.core import Engine
from .._engine.names import Key
from .._engine.orders import Order
from .._engine.view import View
from .._util import checks
from .._values.errors import LimitExceeded, SessionBusy, SessionLost
from .._values.events import Event, Failed, UserText
from .._values.info import Operation, Session, StoredSession
from .._values.limits import LIST_PAGES


class Sessions:
    """`client.sessions`. Names belong to their workspace and their `principal`.

    A method that the agent does not offer raises `UnsupportedOperation`, and sends nothing.
    Cancelling one frees the caller at once, while what the agent has begun is seen through.
    """

    def __init__(self, engine: Engine, view: View, scope: str) -> None:
        self._view = view
        self._engine = engine
        self._scope = scope

    async def supports(self, operation: Operation, *, principal: str | None = None) -> bool:
        """Whether the agent offers an operation, which is the same for every principal."""
        operation = Operation(operation)
        checks.principal(principal)
        async with self._engine.visit(self._view) as process:
            return process.offered.offers(operation)

    def opened(self, *, principal: str | None = None) -> builtins.list[Session]:
        """The sessions that are open in this client, by name. This starts no agent."""
        owner = self._owner(principal)
        own = [session for key, session in self._engine.named.items() if key[:3] == owner]
        sessions = filter(None, (session.describe() for session in own))
        return sorted(sessions, key=lambda session: session.name)

    async def names(self, *, principal: str | None = None) -> dict[str, str]:
        """Each name that a turn would continue, and its conversation's id. This starts no agent.

        Idle names are here too, and with `state_dir`, those that earlier programs left.
        """
        owner = self._owner(principal)
        await trio.lowlevel.checkpoint()
        rows = await self._engine.known(
            workspace=self._view.workspace, scope=self._scope, principal=principal or ""
        )
        return dict(sorted((key.name or "", id) for key, id, _ in rows if key[:3] == owner))

    async def list(self, *, principal: str | None = None) -> builtins.list[StoredSession]:
        """The workspace's stored conversations, except those under another principal's names."""
        owner = self._owner(principal)
        found: dict[str, StoredSession] = {}
        cursors: set[str] = set()
        params = {"cwd": self._view.cwd}
        async with self._engine.visit(self._view, Operation.LIST) as process:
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
        rows = await self._engine.known(workspace=self._view.workspace)
        hidden = {id for key, id, _ in rows if key[:3] != owner}
        return [stored for stored in found.values() if stored.id not in hidden]

    async def load(
        self, name: str, id: str, *, principal: str | None = None
    ) -> builtins.list[Event | UserText]:
        """Open a stored conversation under a name, and return the history that the agent replays.

        Raises:
            SessionBusy: The name holds another conversation, or this one has another name.
        """
        order = await self._order(name, principal, Operation.LOAD, checks.word(id, "id"))
        return builtins.list(order.history.events)

    async def resume(self, name: str, id: str, *, principal: str | None = None) -> Session:
        """As `load`, but the agent replays nothing."""
        return await self._open(name, principal, Operation.RESUME, checks.word(id, "id"))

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
        id = (await self._order(name, principal, Operation.FORK)).forked_id
        way = Operation.RESUME if await self.supports(Operation.RESUME) else Operation.LOAD
        return await self._open(new_name, principal, way, id)

    async def delete(self, id: str, *, principal: str | None = None) -> None:
        """Delete a stored conversation, first closing the session that has it.

        Raises:
            SessionBusy: Another principal or another program has it under a name.
        """
        checks.word(id, "id")
        owner = self._owner(principal)
        async with self._engine.visit(self._view, Operation.DELETE) as process:
            rows = [row for row in await self._engine.known(conversation=id) if row.id == id]
            if any(row.open_elsewhere or row.key[:3] != owner for row in rows):
                raise SessionBusy(f"conversation {id!r} is open under another name")
            for row in rows:
                await self._engine.close_session(row.key, self._view.settings.cancel_grace)
            await process.request(Operation.DELETE, {"sessionId": id})

    async def close(self, name: str, *, principal: str | None = None) -> None:
        """Close a session and forget its name. This succeeds whether or not the name is in use.

        Its turns, running and waiting, fail at once with `TurnCancelled`. The agent keeps the
        conversation, and the name's next turn starts a new one.
        """
        key = self._key(name, principal)
        if not self._engine.closed:
            await self._engine.close_session(key, self._view.settings.cancel_grace)
        await trio.lowlevel.checkpoint()

    def _owner(self, principal: str | None) -> tuple[str, str, str | None]:
        return self._view.workspace, self._scope, checks.principal(principal)

    def _key(self, name: str, principal: str | None) -> Key:
        return Key(*self._owner(principal), checks.session_name(name))

    async def _open(
        self, name: str, principal: str | None, way: Operation | None = None, id: str | None = None
    ) -> Session:
        session = (await self._order(name, principal, way, id)).session
        assert session
        return session

    async def _order(
        self, name: str, principal: str | None, operation: Operation | None, id: str | None = None
    ) -> Order:
        key = self._key(name, principal)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._engine.check_open()
        order = Order(self._view, operation, id)
        await self._engine.session(key).carry_out(order)
        if isinstance(order.outcome, Failed):
            raise order.outcome.cause
        return order
