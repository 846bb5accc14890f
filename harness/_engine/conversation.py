"""A session's conversation: its name in the store, and how it is opened on a process."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._acp import messages
from .._acp.seen_ids import SeenIds
from .._util.aliases import Json
from .._values import info
from .._values.errors import (
    AgentError,
    AgentUnavailable,
    AuthRequired,
    SessionBusy,
    SessionLost,
    UnsupportedOperation,
)
from .._values.events import Failed
from .._values.info import Operation
from .connection import Connection, Owner
from .names import Key, Names, Record
from .orders import Order
from .output import Output
from .pool import Seat
from .process import AgentProcess

_holders = itertools.count(1)


class Conversation:
    """Only its session's actor changes it. `is_open` tells whether any session has an id."""

    id: str | None = None
    has_context = False  # Whether it has had a finished turn.
    _info: info.Session | None = None  # As of the last time that it was attached.
    _saved: Record | None = None  # As the store has it, once the name is claimed.

    def __init__(
        self, key: Key, names: Names, ids: SeenIds, is_open: Callable[[str], bool]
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
        return self._info if self.id else None

    def note_finished_turn(self) -> None:
        self.has_context = True

    def start_afresh(self) -> None:
        self.id, self.has_context, self._info = None, False, None
        self._originals.clear()

    # Its name.

    async def claim(self) -> bool:
        """Hold the name, and take up what it had. False while another program has it open."""
        if self.key.name and not self._saved:
            if not (saved := await self._names.claim(self.key, self._holder)):
                return False
            self._saved, self.id, self.has_context = saved, saved.id, saved.has_context
            self._originals.update(saved.originals)
        return True

    @property
    def is_saved(self) -> bool:
        saved = self._saved
        return not saved or (saved.id == self.id and saved.originals == self._originals)

    async def save(self, *, adopted: bool = False) -> None:
        """Comes before a prompt. A kill may follow, so the turn is taken to have finished."""
        if not self.is_saved:
            record = Record(self.id, True, dict(self._originals))
            await self._names.save(self.key, self._holder, record, exclusive=adopted)
            self._saved = record

    def release(self, idle_for: float) -> None:
        if self._saved:  # A conversation that never had a prompt is not worth a name.
            id = self.id if self.id == self._saved.id else None
            record = Record(id, self.has_context, self._originals)
            self._names.release(self.key, self._holder, record, idle_for)

    @contextmanager
    def adopting(self, id: str) -> Iterator[None]:
        """Put a stored conversation under this name, unless the block fails."""
        if self.id not in (None, id) and self.has_context:
            raise SessionBusy(
                f"session {self.key.name!r} holds another conversation: close it first"
            )
        if self.id != id and self._is_open(id):
            raise SessionBusy(f"conversation {id!r} is open under another name: close that first")
        had_context, self.id, self.has_context = self.has_context, id, True
        try:
            yield
        except BaseException:
            if not had_context:
                self.start_afresh()
            raise

    # Its place on a process.

    async def attach(self, seat: Seat, owner: Owner, order: Order | None) -> Connection:
        """Open it on the seat's process, as an order says or in the best way there is."""
        process, view = seat.process, seat.process.view
        try:
            await process.started()
            if order and order.operation:
                process.require(order.operation)
            view.runtime.before_open(view.settings, process.version)
            standing = {"cwd": view.cwd, **_system_prompt(process)}
            standing["mcpServers"] = await process.mcp.acquire(owner, process.offered)
            opening = _Opening(seat, owner, standing, self._originals, self._seen_ids)
            if order and order.operation and self.id:
                connection = await opening.reopen(order.operation, self.id, order.history)
            elif self.id and (reattached := await self._reattach(opening, self.id)):
                connection = reattached
            else:
                self.start_afresh()
                connection = await opening.create()
        except BaseException:
            seat.leave(still_open=False)
            raise
        self.id = connection.id
        try:
            await connection.set_up(opening.params)
            if order and isinstance(order.history.outcome, Failed) and not order.outcome:
                raise order.history.outcome.cause
        except Exception:
            await connection.aclose()
            if not self.has_context:
                self.start_afresh()
            raise
        return connection

    async def _reattach(self, opening: "_Opening", id: str) -> Connection | None:
        """None if that is not possible, and there is nothing to lose."""
        process, runtime = opening.process, opening.process.view.runtime
        refusal = None
        for operation in filter(process.offered.offers, (Operation.RESUME, Operation.LOAD)):
            try:
                return await opening.reopen(operation, id, None)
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


class _Opening:
    """The calls that open a session. Each leaves its parameters and its connection here."""

    params: Json
    connection: Connection

    def __init__(
        self, seat: Seat, owner: Owner, standing: Json, originals: dict[str, str], ids: SeenIds
    ) -> None:
        self.process = seat.process
        self._standing = standing
        self._connect: Callable[[str], Connection] = lambda id: Connection(
            seat, id, owner, standing, originals, ids
        )

    async def create(self) -> Connection:
        def on_result(result: Json) -> None:
            if not (id := messages.read(result, messages.SessionState).session_id):
                raise AgentUnavailable("the agent answered session/new without a session id")
            self.connection = self._connect(id)
            with self._hanging_up_on_failure():
                self.connection.opened(result)

        with self.process.router.creating():
            return await self._call("session/new", {}, on_result)

    async def reopen(self, operation: Operation, id: str, history: Output | None) -> Connection:
        self.connection = self._connect(id)
        self.connection.updates.begin(history if operation is Operation.LOAD else None)
        with self._hanging_up_on_failure():
            return await self._call(operation, {"sessionId": id}, self.connection.opened)

    async def _call(self, method: str, more: Json, on_result: Callable[[Json], None]) -> Connection:
        view = self.process.view
        self.params = view.runtime.session_params(view.settings, self._standing | more)
        try:
            await self.process.ask(method, self.params, on_result)
        except AgentError as error:
            raise view.runtime.explain(error) from None
        return self.connection

    @contextmanager
    def _hanging_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.connection.hang_up()
            raise


def _system_prompt(process: AgentProcess) -> Json:
    runtime, text = process.view.runtime, process.view.settings.system_prompt
    if not text or runtime.delivers_system_prompt:
        return {}
    if not process.offered.offers("systemPrompt"):
        message = f"{runtime.id} takes no system_prompt: its session/new has no such field"
        raise UnsupportedOperation(message, "session/new")
    return {"systemPrompt": {"mode": "append", "content": [{"type": "text", "text": text}]}}
