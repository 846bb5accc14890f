"""The calls that create, load and resume a session on a process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._acp import messages
from .._acp.seen_ids import SeenIds
from .._util.aliases import Json
from .._values.errors import AgentError, AgentUnavailable, UnsupportedOperation
from .._values.info import Operation
from .connection import Connection, Owner
from .output import Output
from .pool import Seat
from .process import AgentProcess


class Opening:
    """Each call leaves its parameters and its connection here."""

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


def system_prompt(process: AgentProcess) -> Json:
    runtime, text = process.view.runtime, process.view.settings.system_prompt
    if not text or runtime.delivers_system_prompt:
        return {}
    if not process.offered.offers("systemPrompt"):
        message = f"{runtime.id} takes no system_prompt: its session/new has no such field"
        raise UnsupportedOperation(message, "session/new")
    return {"systemPrompt": {"mode": "append", "content": [{"type": "text", "text": text}]}}
