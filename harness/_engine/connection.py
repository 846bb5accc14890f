"""A session's private line to the agent: one conversation, on one process."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import attrs
import trio

from .._acp import messages
from .._acp.codec import encode
from .._acp.rpc import Reply, Request, Route
from .._acp.seen_ids import SeenIds
from .._acp.updates import Audience, Updates
from .._agents.base import Adapter
from .._host.owner import SessionOwner
from .._host.requests import Host
from .._util.aliases import Json
from .._util.lines import trimmed
from .._values.errors import AgentError, HarnessError, UnsupportedOperation
from .._values.events import Completed, Failed, StopReason
from .._values.info import Operation
from .options import Negotiator
from .output import Outcome, Output
from .pool import Seat
from .services import logger
from .turn import Turn
from .view import ProcessKey

_STOP_REASONS = {each.value: each for each in StopReason if each != "permission_denied"}
_CAPABILITY = {"image": "image", "audio": "audio", "resource": "embeddedContext"}


class Owner(SessionOwner, Audience, Protocol):
    """What a connection reports to its session, from the reader."""

    @property
    def was_refused(self) -> bool: ...

    def on_request(self, request: Request) -> None: ...

    def on_finished(self, outcome: Outcome) -> None: ...

    def wake(self) -> None: ...


class Connection:
    """It hears of its session from the moment that it is made, until `hang_up`."""

    _prompt_id = 0  # Of the prompt that the agent has not finished.
    _prompted_at = 0.0
    _answer: Reply | None = None  # To that prompt, if it came before the end of its output.

    def __init__(
        self,
        seat: Seat,
        id: str,
        owner: Owner,
        standing: Json,
        originals: dict[str, str],
        seen_ids: SeenIds,
    ) -> None:
        self.id = id
        self.process = process = seat.process
        self.options = Negotiator(process, originals)
        seen_ids.move_to((process.number, id))
        self.updates = Updates(owner, self.options, seen_ids, process.notice)
        self._seat = seat
        self._owner = owner
        self._standing = standing  # What every call that opens the session carries.
        self._adapter = process.view.runtime.adapter(process.view.settings, self.updates.emit)
        self.on_update: Route = self._adapt_update if self._adapter else self.updates.receive
        cancel = {"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": id}}
        self._cancel = trimmed(encode(cancel))
        process.listen(id, self)

    # Opening and closing.

    def opened(self, result: Json) -> None:
        """In the reader, because updates follow the answer in the same read."""
        self.updates.finish()
        self.options.absorb(messages.read(result, messages.SessionState))
        for update in self.process.router.early_updates(self.id):
            self.on_update(update)
        if self._adapter:
            try:
                self._adapter.opened(result)
            except HarnessError:
                raise
            except Exception:
                logger.exception("a runtime's adapter failed on an opened session")

    async def set_up(self, params: Json) -> None:
        if self._adapter:
            await self._adapter.set_up(self, params)

    @property
    def version(self) -> str:
        return self.process.version

    async def request(self, method: str, params: Json) -> Json:
        return await self.process.request(method, {"sessionId": self.id, **params})

    async def fork(self) -> str:
        process, view = self.process, self.process.view
        process.require(Operation.FORK)
        params = view.runtime.session_params(view.settings, dict(self._standing))
        result = await self.request(Operation.FORK, params)
        if not (id := messages.read(result, messages.SessionState).session_id):
            raise AgentError("the agent answered session/fork without a session id")
        # Its own actor opens it afresh, wherever the pool seats it.
        if process.offered.offers(Operation.CLOSE):
            await process.request(Operation.CLOSE.value, {"sessionId": id})
        return id

    def hang_up(self) -> None:
        self.process.stop_listening(self.id)
        self.process.peer.forget(self._prompt_id)

    def close(self, on_closed: Callable[[], None] = lambda: None) -> None:
        """Tell the agent if it can be told, and give up the seat at once."""
        self.hang_up()
        told = False
        if self.process.offered.offers(Operation.CLOSE):
            with suppress(HarnessError):
                self.process.peer.call(
                    Operation.CLOSE, {"sessionId": self.id}, lambda _: on_closed()
                )
                told = True
        self._seat.leave(still_open=not told)
        if not told:
            on_closed()

    async def aclose(self) -> None:
        closed = trio.Event()
        self.close(closed.set)
        with trio.move_on_after(self.process.view.settings.cancel_grace):
            await closed.wait()
        if not closed.is_set():
            self.process.retire()  # It may still hold the session.

    # Whether it will do.

    @property
    def must_leave(self) -> bool:
        return not self.process.alive or (self._seat.evicted and self._seat.movable)

    def is_for(self, key: ProcessKey) -> bool:
        return self._seat.key == key and self._seat.key.view.origin == key.view.origin

    def suits(self, turn: Turn) -> bool:
        """Whether the turn's settings and options, and a safe mode, are all in force."""
        view = self._seat.key.view.origin
        same_view = view is turn.view or view == turn.view
        return same_view and self.options.settled == turn.selection and self.process.alive

    def check_movable(self) -> None:
        if not self._seat.movable:
            raise UnsupportedOperation(
                f"{self.process.view.runtime.id} can neither resume nor load a session, so "
                f"{self._owner.name!r} cannot go on under other settings: use those that it "
                "began with, or close it first",
                Operation.RESUME.value,
            )

    # A prompt.

    def prompt(self, blocks: list[Json]) -> bool:
        """False if it is certain that nothing was sent."""
        process = self.process
        if len(blocks) > 1 or blocks[0]["type"] != "text":
            self._check_attachments(blocks)
        if self._adapter:
            blocks = self._adapter.prompt(blocks)
        params = {"sessionId": self.id, "prompt": blocks}
        id = process.peer.call("session/prompt", params, self._on_answer)
        if not process.alive:
            process.peer.forget(id)
            return False
        self._prompt_id, self._prompted_at = id, time.monotonic()
        self.updates.begin()
        return True

    def cancel(self) -> None:
        self.process.peer.write(self._cancel)

    def end_commands(self, output: Output) -> None:
        """For an agent that leaves a cancelled turn's commands running."""
        variable, link = self.process.view.runtime.session_variable, self.process.link
        if variable and link and output.tool_calls.any_unfinished:
            span = (self._prompted_at, time.monotonic())
            self.process.start_soon(functools.partial(link.end_commands, variable, self.id, *span))

    def _check_attachments(self, blocks: list[Json]) -> None:
        offered = self.process.offered.prompt_capabilities
        for block in blocks:
            if (needed := _CAPABILITY.get(block["type"])) and not offered.get(needed):
                raise UnsupportedOperation(
                    f"{self.process.view.runtime.id} takes no {block['type']} in session/prompt",
                    "session/prompt",
                )

    # From the reader.

    def host(self, turn: Turn) -> Host:
        """What answers the agent's requests in one turn, with that turn's own callbacks."""
        settings, own, adapter = self.process.view.settings, turn.view.settings, self._adapter
        if (own.permissions, own.on_question) != (settings.permissions, settings.on_question):
            callbacks: Json = {"permissions": own.permissions, "on_question": own.on_question}
            settings = attrs.evolve(settings, **callbacks)
        refine, tell = (adapter.permission, adapter.refused) if adapter else (None, None)
        return Host(settings, self._owner, refine, self.updates.emit, tell)

    def on_request(self, request: Request) -> None:
        self._owner.on_request(request)

    def on_lost(self, error: HarnessError) -> None:
        if self._answer is not None:
            self._finish(error)
        self._owner.wake()

    def _on_answer(self, reply: Reply) -> None:
        self._answer = reply
        self._finish_if_all_is_said()

    def _adapt_update(self, update: Json) -> None:
        assert self._adapter
        if output := self._owner.output:
            output.heard()
        try:
            if type(update) is dict:
                self._adapter.update(update)
        except HarnessError as error:
            error.args = tuple(self.process.view.secrets(list(error.args)))
            self._owner.on_failure(error)
        except Exception:
            logger.exception("a runtime's adapter failed on an update")
        if self._answer is not None:
            self._finish_if_all_is_said()

    def _finish_if_all_is_said(self) -> None:
        reply = self._answer
        assert reply is not None
        if self._adapter:
            try:
                if isinstance(reply, dict) and not self._adapter.has_finished():
                    return
                reply = self._adapter.answer(reply)
            except Exception:
                logger.exception("a runtime's adapter failed on an answer")
        self._finish(reply)

    def _finish(self, reply: Reply) -> None:
        self._answer = None
        self.updates.finish()
        if isinstance(reply, AgentError):
            reply = self.process.view.runtime.explain(reply)
        if isinstance(reply, HarnessError):
            return self._owner.on_finished(Failed(reply))
        answer = messages.read(reply, messages.Answer)
        reason = _STOP_REASONS.get(answer.stop_reason, answer.stop_reason)
        if self._owner.was_refused and self._stopped_at_refusal(reply):
            reason = StopReason.PERMISSION_DENIED
        self._owner.on_finished(Completed(reason, answer.usage))

    def _stopped_at_refusal(self, reply: Json) -> bool:
        try:
            return (self._adapter or Adapter(self.updates.emit)).stopped_at_refusal(reply)
        except Exception:
            logger.exception("a runtime's adapter failed on an answer")
            return False
