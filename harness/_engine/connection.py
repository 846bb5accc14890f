"""A session's private line to the agent. Nothing else sends or receives its messages."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import trio

from .._acp import messages
from .._acp.codec import encode
from .._acp.rpc import INTERNAL_ERROR, Reply, Request, RequestError, Route
from .._host.owner import SessionOwner
from .._host.requests import Host
from .._util.aliases import Json
from .._util.lines import trimmed
from .._values.errors import (
    AgentError,
    AgentUnavailable,
    HarnessError,
    LimitExceeded,
    UnsupportedOperation,
)
from .._values.events import Completed, Failed, StopReason
from .._values.limits import OPEN_REQUESTS
from .options import Negotiator
from .process import AgentProcess
from .seen_ids import SeenIds
from .services import Services, logger
from .tool_calls import FINISHED
from .turn import Outcome, TurnState
from .updates import Updates, size_of

_REPEAT_CANCEL_SECONDS = 1.0
_STOP_REASONS = {reason.value: reason for reason in StopReason}
_CAPABILITY = {"image": "image", "audio": "audio", "resource": "embeddedContext"}


class Owner(SessionOwner, Protocol):
    """What a connection needs of its session, which outlives it."""

    has_context: bool
    seen_ids: SeenIds
    wake_actor: Callable[[], None]
    send_next: Callable[[], None]


class AgentConnection:
    """The methods that are not async are safe to call from any task, the reader included."""

    process: AgentProcess  # Set by the pool, along with `seated`.
    seated = False
    id: str | None = None
    prompted: TurnState | None = None  # The turn whose prompt is unanswered: the session is busy.
    idle_since: float | None = None
    evicted = False
    repeat_cancel_at: float
    own_model: str | None = None  # A turn's model that needs a process started with it.

    def __init__(self, services: Services, owner: Owner, options: Negotiator) -> None:
        self.owner = owner
        self.options = options
        self.updates = Updates(services, options, owner.seen_ids)
        self._services = services
        self._adapter = services.runtime.adapter(services.settings, self._emit)
        refine = self._adapter.permission if self._adapter else None
        self._host = Host(services.settings, owner, refine, self._emit)
        self.on_update: Route = self._adapt_update if self._adapter else self.updates.receive
        self._requests: set[Request] = set()
        self._prompt_id = 0
        self._prompted_at = 0.0

    @property
    def offered(self) -> messages.Capabilities:
        assert self.process.info
        return self.process.info.agent_capabilities

    @property
    def movable(self) -> bool:
        """Whether the conversation could go on in another process."""
        if not self.owner.has_context or not self.process.info:
            return True
        return self.offered.offers("session/resume") or self.offered.offers("session/load")

    @property
    def version(self) -> str:
        about = self.process.info and self.process.info.agent_info
        return about.version if about else ""

    @property
    def must_leave(self) -> bool:
        return self.process.link.broken or bool(
            self.process.error or (self.evicted and self.movable)
        )

    def evict(self) -> None:
        """Ask the session to give up its seat, once no turn is running."""
        self.evicted = True
        self.owner.wake_actor()

    async def open(self, method: str, params: Json, replay_to: TurnState | None = None) -> None:
        """Create, load or resume the session."""

        def on_result(result: Json) -> None:
            # In the reader, because updates follow the answer in the same read.
            self.updates.finish()
            self.updates.turn = None
            state = messages.read(result, messages.SessionState)
            if self.id is None and not state.session_id:
                raise AgentUnavailable(f"the agent answered {method} without a session id")
            self.options.absorb(state)
            if self.id is None and state.session_id:
                self._listen(state.session_id)
                for update in self.process.early_updates(state.session_id):
                    self.on_update(update)
            if self._adapter:
                try:
                    self._adapter.opened(result)
                except HarnessError:
                    raise
                except Exception:
                    logger.exception("a runtime's adapter failed on an opened session")

        self._opened_with = params
        if "sessionId" in params:
            self._listen(params["sessionId"])
        if replay_to and replay_to.outcome is None:
            self.updates.begin(replay_to, replaying=True)
        try:
            await self.process.request(method, params, on_result)
        except AgentError as error:
            self.hang_up()
            raise self._services.runtime.explain(error) from None
        except BaseException:
            self.hang_up()
            raise

    async def set_up(self) -> None:
        if self._adapter:
            await self._adapter.set_up(self, self._opened_with)

    async def request(self, method: str, params: Json) -> Json:
        return await self.process.request(method, {"sessionId": self.id, **params})

    def hang_up(self) -> None:
        """Hear nothing more of this session, and stop waiting for its prompt's answer."""
        self.updates.turn = None
        if self.id is not None:
            self.process.stop_listening(self.id)
            self.id = None
        if turn := self.prompted:
            self.process.peer.forget(self._prompt_id)
            self.prompted = None
            turn.cancel("the client was closed")
            if not turn.released.is_set():
                turn.release()

    def _listen(self, session_id: str) -> None:
        self.process.listen(session_id, self)
        self.id = session_id
        cancel = {"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": session_id}}
        self._cancel = trimmed(encode(cancel))
        self.owner.seen_ids.origin = hash((self.process.number, session_id))

    # A turn.

    def prompt(self, turn: TurnState, blocks: list[Json]) -> bool:
        """Send a prompt and deliver what follows. False if it is certain that nothing was sent."""
        process = self.process
        if len(blocks) > 1 or blocks[0]["type"] != "text":
            self._check_attachments(blocks)
        if self._adapter:
            blocks = self._adapter.prompt(blocks)
        params = {"sessionId": self.id, "prompt": blocks}
        self._prompt_id = process.peer.call("session/prompt", params, self._on_answer)
        if process.link.broken:
            process.peer.forget(self._prompt_id)
            return False
        self.prompted = turn
        self.idle_since = None
        self._prompted_at = time.monotonic()
        self.updates.begin(turn)
        turn.holder = self._on_turn_end
        if turn.watched:
            turn.heard()
            if turn.observer:
                turn.observe(turn.observer.prompted, self.id, self.options.configuration)
        return True

    def _check_attachments(self, blocks: list[Json]) -> None:
        offered = self.offered.prompt_capabilities
        for block in blocks:
            if (needed := _CAPABILITY.get(block["type"])) and not offered.get(needed):
                raise UnsupportedOperation(
                    f"{self._services.runtime.id} takes no {block['type']} in session/prompt",
                    "session/prompt",
                )

    def send_cancel(self) -> None:
        self.process.peer.write(self._cancel)
        self.repeat_cancel_at = trio.current_time() + _REPEAT_CANCEL_SECONDS

    def _on_turn_end(self, turn: TurnState) -> None:
        self.updates.turn = None
        if self.prompted is turn:
            self.send_cancel()
            turn.cancel_sent_at = trio.current_time()
            turn.grace_ends_at = turn.cancel_sent_at + self._services.settings.cancel_grace
            # Agents answer in milliseconds, so the actor is seldom woken for the grace at all.
            turn.scope.deadline = min(self.repeat_cancel_at, turn.grace_ends_at)
        for request in self._requests:
            request.cancel()
        self._host.end_turn()

    def _on_answer(self, reply: Reply) -> None:
        turn = self.prompted
        assert turn
        if self._adapter:
            try:
                reply = self._adapter.answer(reply)
            except Exception:
                logger.exception("a runtime's adapter failed on an answer")
        self.prompted = None
        if turn.outcome is not None:
            if self._services.runtime.session_variable:
                self._end_commands(turn)
            # Not at once: text behind this answer, in the same read, would join the next turn.
            self.process.after_read.append(self.owner.send_next)
            return turn.release()
        self.updates.finish()
        if isinstance(reply, AgentError):
            reply = self._services.runtime.explain(reply)
        if isinstance(reply, HarnessError):
            return turn.fail(reply)
        self.owner.has_context = True
        answer = messages.read(reply, messages.Answer)
        completed = Completed(
            _STOP_REASONS.get(answer.stop_reason, answer.stop_reason), answer.usage
        )
        if outcome := self._review(turn, completed) if turn.review else completed:
            turn.settle(outcome)

    def _review(self, turn: TurnState, completed: Completed) -> Outcome | None:
        """None if the turn goes on with a further prompt, so that no other can come between."""
        assert turn.review
        assert turn.text is not None
        try:
            verdict = turn.context.copy().run(turn.review, turn.text.decode(), completed)
            if not isinstance(verdict, list) or turn.outcome:
                return None if isinstance(verdict, list) else verdict
            if not self.prompt(turn, verdict):
                return Failed(AgentUnavailable("the agent ended before its answer was repaired"))
        except HarnessError as error:
            return Failed(error)
        turn.text.clear()
        return None

    def _end_commands(self, turn: TurnState) -> None:
        variable, link = self._services.runtime.session_variable, self.process.link
        if variable and self.id and any(c.status not in FINISHED for c in turn.tool_calls.values()):
            span = (self._prompted_at, time.monotonic())
            self._services.start_soon(
                functools.partial(link.end_commands, variable, self.id, *span)
            )

    def _emit(self, update: Json) -> None:
        self.updates.receive(update)

    def _adapt_update(self, update: Json) -> None:
        assert self._adapter
        turn = self.updates.turn
        if turn:
            turn.heard()
        try:
            self._adapter.update(update)
        except HarnessError as error:
            if turn:
                error.args = tuple(self._services.secrets(list(error.args)))
                turn.fail(error)
        except Exception:
            logger.exception("a runtime's adapter failed on an update")

    # The agent's requests.

    def on_request(self, request: Request) -> None:
        turn = self.updates.turn if self.prompted else None
        if turn and len(self._requests) >= OPEN_REQUESTS:
            turn.fail(LimitExceeded(f"the agent has over {OPEN_REQUESTS} requests open"))
        if turn is None or turn.outcome or self._is_about_an_old_call(request):
            return request.cancel()
        self._requests.add(request)
        turn.start_task(functools.partial(self._serve, turn, request), request.scope)

    def _is_about_an_old_call(self, request: Request) -> bool:
        with suppress(KeyError, TypeError):
            return self.owner.seen_ids.is_old(request.params["toolCall"]["toolCallId"])
        return False

    async def _serve(self, turn: TurnState, request: Request) -> None:
        refusals = len(turn.refused)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            request.answer(await self._host.answer(turn, request.method, request.params))
        except RequestError as error:
            request.refuse(error.code, str(error))
        except Exception:
            logger.exception("answering %s failed", request.method)
            request.refuse(INTERNAL_ERROR, "Internal error")
        finally:
            self._requests.discard(request)
            request.cancel()
        if len(turn.refused) > refusals:  # The turn keeps it.
            turn.hold(size_of(request.params))
