"""A client's named sessions, and the conversations that its agent keeps."""

import builtins
from secrets import token_hex

import trio

from .._acp import messages
from .._engine.conversation import has_its_birthmark
from .._engine.core import Engine
from .._engine.names import Key, Owned, Ref
from .._engine.orders import Order
from .._engine.process import AgentProcess
from .._engine.view import View
from .._util import checks
from .._values.errors import AgentError, LimitExceeded, SessionBusy, SessionLost
from .._values.events import Event, Failed, UserText
from .._values.info import Operation, Session, StoredSession
from .._values.limits import LIST_PAGES

_NOBODY = ("", None)


class Sessions:
    """`client.sessions`. Names belong to their workspace and their `principal`.

    A principal can list, load and delete only the conversations that are recorded as theirs. With
    no principal, these reach the conversations that have no owner.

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
        return dict(sorted((key.name or "", ref.id) for key, ref, _ in rows if key[:3] == owner))

    async def list(self, *, principal: str | None = None) -> builtins.list[StoredSession]:
        """The workspace's stored conversations that the principal may load."""
        owner, names = (self._scope, checks.principal(principal)), self._engine.names
        if not principal:
            async with self._engine.visit(self._view, Operation.LIST) as process:
                found = await self._listed(process)
            taken = [
                each.ref
                for each in await names.owners(store="")
                if each[1:] not in (owner, _NOBODY)
            ]
            taken += [row.ref for row in await self._engine.known() if row.key[1:3] != owner]
            hidden = {ref.id for ref in taken if not ref.store}
            return [each for each in found.values() if each.id not in hidden]
        refs = [each.ref for each in await names.owners(scope=self._scope, principal=principal)]
        refs += [
            row.ref
            for row in await self._engine.known(principal=principal)
            if row.key[1:3] == owner
        ]
        theirs: dict[str, StoredSession] = {}
        for store in sorted({ref.store for ref in refs}) or [""]:
            async with self._engine.visit(self._view, Operation.LIST, store) as process:
                listed = await self._listed(process)
                own = {ref.id: ref for ref in refs if ref.store == store}
                for id in [id for id in listed if id in own]:
                    if await has_its_birthmark(process, own[id]) is not False:
                        theirs[id] = listed[id]
        return [*theirs.values()]

    async def hand_over(self, id: str, *, to: str) -> None:
        """Give a stored conversation that has no owner to a principal, who can then load it.

        Raises:
            SessionBusy: It has an owner or a name.
        """
        ref = await self._find(id, None)
        await self._check_unnamed(ref, but=None)
        await self._engine.names.own(ref, self._scope, checks.word(to, "to"))

    async def load(
        self, name: str, id: str, *, principal: str | None = None
    ) -> builtins.list[Event | UserText]:
        """Open a stored conversation under a name, and return the history that the agent replays.

        Raises:
            SessionBusy: The name holds another conversation, or this one has another name or owner.
            SessionLost: No such conversation is recorded as the principal's.
        """
        order = await self._order(name, principal, Operation.LOAD, await self._find(id, principal))
        return builtins.list(order.history.events)

    async def resume(self, name: str, id: str, *, principal: str | None = None) -> Session:
        """As `load`, but the agent replays nothing."""
        return await self._open(name, principal, Operation.RESUME, await self._find(id, principal))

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
        fork = (await self._order(name, principal, Operation.FORK)).forked
        way = Operation.RESUME if await self.supports(Operation.RESUME) else Operation.LOAD
        return await self._open(new_name, principal, way, fork)

    async def delete(self, id: str, *, principal: str | None = None) -> None:
        """Delete a stored conversation, first closing the session that has it.

        Raises:
            SessionBusy: It is another's, or another program has it open.
            SessionLost: No such conversation is recorded as the principal's.
        """
        ref = await self._find(id, principal)
        async with self._engine.visit(self._view, Operation.DELETE, ref.store) as process:
            for key in await self._check_unnamed(ref, but=self._owner(principal)):
                await self._engine.close_session(key, self._view.settings.cancel_grace)
            if await has_its_birthmark(process, ref) is False:
                raise SessionLost(f"conversation {id!r} is gone, and the agent has reused its id")
            # First, or a new conversation that is given the same id could lose its owner.
            await self._engine.names.disown(ref, token_hex(8))
            try:
                await process.insist(Operation.DELETE, {"sessionId": id})
            except AgentError:
                await self._engine.names.own(ref, self._scope, principal)
                raise

    async def close(self, name: str, *, principal: str | None = None) -> None:
        """Close a session and forget its name. This succeeds whether or not the name is in use.

        Its turns, running and waiting, fail at once with `TurnCancelled`. The agent keeps the
        conversation, and the name's next turn starts a new one.
        """
        key = self._key(name, principal)
        if not self._engine.closed:
            await self._engine.close_session(key, self._view.settings.cancel_grace)
        await trio.lowlevel.checkpoint()

    async def _find(self, id: str, principal: str | None) -> Ref:
        """The conversation that an id stands for, if it is within the principal's reach."""
        owner = (self._scope, checks.principal(principal))
        checks.word(id, "id")
        await trio.lowlevel.checkpoint()
        named = [row for row in await self._engine.known(conversation=id) if row.ref.id == id]
        found = await self._engine.names.owners(id=id)
        # A name is proof too, unless the id is known to have passed to another conversation.
        recorded = {each.ref.store for each in found}
        found += [Owned(ref, *key[1:3]) for key, ref, _ in named if ref.store not in recorded]
        if own := [each.ref for each in found if each[1:] == owner]:
            return max(own, key=lambda ref: ref.store)
        shared = [each for each in found if not each.ref.store]
        if any(each[1:] != _NOBODY for each in shared):
            raise SessionBusy(f"conversation {id!r} belongs to another principal or scope")
        if principal and any(not row.ref.store for row in named):
            raise SessionBusy(f"conversation {id!r} is open under another name")
        if principal:
            raise SessionLost(
                f"no conversation {id!r} is recorded for {principal!r}: see `sessions.hand_over`"
            )
        return shared[0].ref if shared else Ref(id)

    async def _check_unnamed(self, ref: Ref, but: tuple[object, ...] | None) -> builtins.list[Key]:
        """Returns the names that it has under that one owner."""
        rows = [row for row in await self._engine.known(conversation=ref.id) if row.ref == ref]
        if any(row.open_elsewhere or row.key[:3] != but for row in rows):
            raise SessionBusy(f"conversation {ref.id!r} is open under another name")
        return [row.key for row in rows]

    async def _listed(self, process: AgentProcess) -> dict[str, StoredSession]:
        found: dict[str, StoredSession] = {}
        cursors: set[str] = set()
        params = {"cwd": self._view.cwd}
        while True:
            page = messages.read(await process.request(Operation.LIST, params), messages.Page)
            for each in page.sessions:
                stored = StoredSession(each.session_id, each.title, each.updated_at)
                found.setdefault(stored.id, stored)
            if not page.next_cursor or page.next_cursor in cursors:
                return found
            if len(cursors) >= LIST_PAGES:
                raise LimitExceeded(f"the agent's session list has over {LIST_PAGES} pages")
            cursors.add(page.next_cursor)
            params["cursor"] = page.next_cursor

    def _owner(self, principal: str | None) -> tuple[str, str, str | None]:
        return self._view.workspace, self._scope, checks.principal(principal)

    def _key(self, name: str, principal: str | None) -> Key:
        return Key(*self._owner(principal), checks.session_name(name))

    async def _open(
        self, name: str, principal: str | None, way: Operation | None = None, ref: Ref | None = None
    ) -> Session:
        session = (await self._order(name, principal, way, ref)).session
        assert session
        return session

    async def _order(
        self, name: str, principal: str | None, operation: Operation | None, ref: Ref | None = None
    ) -> Order:
        key = self._key(name, principal)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._engine.check_open()
        order = Order(self._view, operation, ref)
        await self._engine.session(key).carry_out(order)
        if isinstance(order.outcome, Failed):
            raise order.outcome.cause
        return order
