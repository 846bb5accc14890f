"""A session's conversation: its name in the store, and how it is opened on a process."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from secrets import token_hex

from .._acp.seen_ids import SeenIds
from .._values import info
from .._values.errors import (
    AgentError,
    AuthRequired,
    SessionBusy,
    SessionLost,
)
from .._values.events import Failed
from .._values.info import Operation
from .connection import Connection, Owner
from .names import Key, Names, Record, Ref
from .opening import Opening, system_prompt
from .orders import Order
from .pool import Seat
from .process import AgentProcess
from .turn import Turn
from .view import ProcessKey, View

_BY_THE_AGENT = "agent:"
_holders = itertools.count(1)


class Conversation:
    """Only its session's actor changes it. `is_open` tells whether any session has another."""

    ref: Ref | None = None
    has_context = False  # Whether it has had a finished turn.
    _info: info.Session | None = None  # As of the last time that it was attached.
    _saved: Record | None = None  # As the store has it, once the name is claimed.

    def __init__(
        self, key: Key, names: Names, ids: SeenIds, is_open: Callable[[Ref], bool]
    ) -> None:
        self.key = key
        self._names = names
        self._is_open = is_open
        self._holder = next(_holders)
        self._originals: dict[str, str] = {}
        self._seen_ids = ids

    def describe(self, connection: Connection | None) -> info.Session | None:
        if self.key.name and connection:
            title, usage = connection.updates.title, connection.updates.usage
            self._info = info.Session(
                self.key.name,
                self.key.principal,
                connection.id,
                connection.options.configuration,
                title or (self._info.title if self._info else None),
                *((usage.context_used, usage.context_size) if usage else ()),
            )
        return self._info if self.ref else None

    def note_finished_turn(self) -> None:
        self.has_context = True

    def start_afresh(self) -> None:
        self.ref, self.has_context, self._info = None, False, None
        self._originals.clear()

    # Its name.

    async def claim(self) -> bool:
        """Hold the name, and take up what it had. False while another program has it open."""
        if self.key.name and not self._saved:
            if not (saved := await self._names.claim(self.key, self._holder)):
                return False
            self._saved, self.ref, self.has_context = saved, saved.ref, saved.has_context
            self._originals.update(saved.originals)
        return True

    @property
    def is_saved(self) -> bool:
        saved = self._saved
        return not saved or (saved.ref == self.ref and saved.originals == self._originals)

    async def save(self, *, adopted: bool = False) -> None:
        """Comes before a prompt. A kill may follow, so the turn is taken to have finished."""
        if not self.is_saved:
            record = Record(self.ref, True, dict(self._originals))
            await self._names.save(self.key, self._holder, record, exclusive=adopted)
            self._saved = record

    def release(self, idle_for: float) -> None:
        if self._saved:  # A conversation that never had a prompt is not worth a name.
            ref = self.ref if self.ref == self._saved.ref else None
            record = Record(ref, self.has_context, self._originals)
            self._names.release(self.key, self._holder, record, idle_for)

    @contextmanager
    def adopting(self, ref: Ref) -> Iterator[None]:
        """Put a stored conversation under this name, unless the block fails."""
        if self.ref not in (None, ref) and self.has_context:
            raise SessionBusy(
                f"session {self.key.name!r} holds another conversation: close it first"
            )
        if self.ref != ref and self._is_open(ref):
            raise SessionBusy(
                f"conversation {ref.id!r} is open under another name: close that first"
            )
        had_context, self.ref, self.has_context = self.has_context, ref, True
        try:
            yield
        except BaseException:
            if not had_context:
                self.start_afresh()
            raise

    # Its store.

    def process_key(self, request: Turn | Order) -> ProcessKey:
        view = request.view
        if store := self._store_under(view):
            view = view.with_own_store(self._names.folder_of(store))
        elif self.key.principal and view.runtime.needs_own_store(view.settings):
            view = view.with_own_store(None)
        return view.process_key(self.key.principal, request.selection)

    async def move_if_need_be(self, view: View) -> None:
        """Leave the shared store, if under these settings its principal could read the rest."""
        principal, runtime, ref = self.key.principal, view.runtime, self.ref
        if not (principal and ref and not ref.store and runtime.needs_own_store(view.settings)):
            return
        if not self.has_context:
            return self.start_afresh()
        if not await self._is_still_recorded(ref):
            return  # Attaching tells of the loss.
        own = view.with_own_store(self._names.folder_of(principal))
        if id := await runtime.move_to_own_store(view.settings, own.settings, ref.id, _mark(ref)):
            self.ref = Ref(id, principal, ref.birth)
            await self._names.own(self.ref, self.key.scope, principal)
            await self.save()
            await self._names.disown(ref, token_hex(8))

    def _store_under(self, view: View) -> str:
        if self.ref:
            return self.ref.store
        return self.key.principal or "" if view.runtime.needs_own_store(view.settings) else ""

    async def _note_birth(self, id: str, store: str, process: AgentProcess) -> Ref:
        """Record a new conversation as this session's owner's, in place of any that had its id."""
        _, scope, principal, name = self.key
        if not (scope or principal or name):
            await self._names.disown(ref := Ref(id, store), token_hex(8))
        else:
            mark = await process.view.runtime.birthmark(process.request, id)
            ref = Ref(id, store, token_hex(8) + (_BY_THE_AGENT + mark if mark else ""))
            await self._names.own(ref, scope, principal)
        return ref

    async def _is_still_recorded(self, ref: Ref) -> bool:
        recorded = await self._names.owners(id=ref.id, store=ref.store)
        return all(each.ref == ref for each in recorded)

    async def _check_birth(self, ref: Ref, process: AgentProcess) -> None:
        # Both, since two conversations can have one mark, such as the second of their creation.
        if await has_its_birthmark(process, ref) is False or not await self._is_still_recorded(ref):
            raise SessionLost(f"conversation {ref.id!r} is lost: the agent has reused its id")

    # Its place on a process.

    async def attach(self, seat: Seat, owner: Owner, order: Order | None) -> Connection:
        """Open it on the seat's process, as an order says or in the best way there is."""
        process, view = seat.process, seat.process.view
        store = self._store_under(view.origin)
        try:
            await process.started()
            if order and order.operation:
                process.require(order.operation)
            view.runtime.before_open(view.settings, process.version)
            standing = {"cwd": view.cwd, **system_prompt(process)}
            standing["mcpServers"] = await process.mcp.acquire(owner, process.offered)
            opening = Opening(seat, owner, standing, self._originals, self._seen_ids)
            if order and order.operation and self.ref:
                await self._check_birth(self.ref, process)
                connection = await opening.reopen(order.operation, self.ref.id, order.history)
            elif self.ref and (reattached := await self._reattach(opening, self.ref)):
                connection = reattached
            else:
                self.start_afresh()
                connection = await opening.create()
        except BaseException:
            seat.leave(still_open=False)
            raise
        try:
            self.ref = self.ref or await self._note_birth(connection.id, store, process)
            if order:
                await self._names.own(self.ref, self.key.scope, self.key.principal)
            await connection.set_up(opening.params)
            if order and isinstance(order.history.outcome, Failed) and not order.outcome:
                raise order.history.outcome.cause
        except Exception:
            await connection.aclose()
            if not self.has_context:
                self.start_afresh()
            raise
        return connection

    async def fork(self, connection: Connection) -> Ref:
        assert self.ref
        return await self._note_birth(await connection.fork(), self.ref.store, connection.process)

    async def _reattach(self, opening: Opening, ref: Ref) -> Connection | None:
        """None if that is not possible, and there is nothing to lose."""
        process, runtime = opening.process, opening.process.view.runtime
        try:
            await self._check_birth(ref, process)
        except SessionLost:
            if self.has_context:
                raise
            return None
        refusal = None
        for operation in filter(process.offered.offers, (Operation.RESUME, Operation.LOAD)):
            try:
                return await opening.reopen(operation, ref.id, None)
            except AgentError as error:
                if isinstance(error, AuthRequired) or runtime.is_transient(error):
                    raise
                refusal = error
        if not self.has_context:
            return None
        subject = f"the conversation of session {self.key.name!r}"
        if not refusal:
            raise SessionLost(f"{subject} is lost: {runtime.id} can neither resume nor load one")
        if await runtime.is_gone(refusal, opening.connection, opening.params):
            raise SessionLost(f"{subject} is lost: {refusal}")
        kept = copy.copy(refusal)
        kept.args = (
            f"{subject} could not be reopened: {refusal}. It is kept: try again, or close the "
            "session to start afresh",
        )
        raise kept


def _mark(ref: Ref) -> str | None:
    return ref.birth.partition(_BY_THE_AGENT)[2] or None


async def has_its_birthmark(process: AgentProcess, ref: Ref) -> bool | None:
    """None if the agent cannot tell."""
    mark = _mark(ref) and await process.view.runtime.birthmark(process.request, ref.id)
    return mark == _mark(ref) if mark else None
