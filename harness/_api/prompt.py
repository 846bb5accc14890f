"""The description of one turn, and the two ways to run it."""

import math
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, NamedTuple, TypeVar, Unpack, overload

import attrs
import trio

from .._engine import follow_ups
from .._engine import turn as engine_turn
from .._engine.core import Engine
from .._engine.names import Key
from .._engine.services import logger
from .._engine.session import Session
from .._engine.view import View
from .._util import checks
from .._util.aliases import Duration, Json, StrPath
from .._values.events import Attachment, Completed, Failed
from .._values.keywords import OptionsKeywords
from .._values.observer import TurnInfo
from .._values.policy import PermissionRequest
from .._values.settings import Options
from .stream import Turn

T = TypeVar("T")


@attrs.frozen
class Response(Generic[T]):
    """A finished turn.

    Attributes:
        content: The text of the answer.
        completion: Why the agent stopped, and the tokens that it used.
        output: The value of the type given to `call(output=)`.
        attachments: The parts of the answer that are not text.
        refused: What the agent asked to do and was refused, which may explain an empty answer.
    """

    content: str
    completion: Completed
    output: T
    attachments: tuple[Attachment, ...] = ()
    refused: tuple[PermissionRequest, ...] = ()


class _Plan(NamedTuple):
    blocks: tuple[Json, ...] = ()
    options: Options = Options()
    wait_if_busy: float = math.inf
    attached_bytes: int = 0


class Prompt:
    """One turn, described. It is immutable: each method returns a new `Prompt`.

    Get one from `Client.prompt`. Nothing is sent before `call` or entering `stream`.
    """

    __slots__ = ("_engine", "_key", "_plan", "_view")

    def __init__(self, engine: Engine, view: View, key: Key, plan: _Plan = _Plan()) -> None:  # noqa: B008
        self._engine = engine
        self._view = view
        self._key = key
        self._plan = plan

    def session(self, name: str) -> "Prompt":
        """Run in a named conversation. Without one, the turn has a throwaway session."""
        workspace, scope, principal, _ = self._key
        key = Key(workspace, scope, principal, checks.session_name(name))
        return Prompt(self._engine, self._view, key, self._plan)

    def principal(self, name: str | None) -> "Prompt":
        """Run on behalf of a user: in their own sessions, with their MCP credentials."""
        workspace, scope, _, session = self._key
        key = Key(workspace, scope, checks.principal(name), session)
        return Prompt(self._engine, self._view, key, self._plan)

    def user(self, text: str) -> "Prompt":
        """Append text. The agent gets each piece as a block of its own."""
        blocks, options, wait_if_busy, attached_bytes = self._plan
        if checks.text(text, "a prompt"):
            blocks = (*blocks, {"type": "text", "text": text})
        return Prompt(
            self._engine,
            self._view,
            self._key,
            _Plan(blocks, options, wait_if_busy, attached_bytes),
        )

    def attach(
        self,
        source: StrPath | bytes | Attachment,
        *,
        mime_type: str | None = None,
        name: str | None = None,
    ) -> "Prompt":
        """Append a file, an image or a resource. A file is read now.

        If the agent does not take that kind of content, the turn fails with
        `UnsupportedOperation` and nothing is sent.

        Args:
            source: A path, the content itself, or an `Attachment`.
            mime_type: Needed for binary content whose name does not tell its type.
            name: What to call it, in place of the file's name.

        Raises:
            ValueError: The file cannot be read, or its type is unknown.
            LimitExceeded: The prompt's attachments are over 32 MiB together.
        """
        from .attachments import to_block

        plan, settings = self._plan, self._view.settings
        block, total = to_block(source, mime_type, name, settings, plan.attached_bytes)
        plan = plan._replace(blocks=(*plan.blocks, block), attached_bytes=total)
        return Prompt(self._engine, self._view, self._key, plan)

    def options(
        self, options: Options | None = None, /, **keywords: Unpack[OptionsKeywords]
    ) -> "Prompt":
        """Override the client's timeouts, model, mode or provider, for this turn only."""
        if not isinstance(options, Options | None):
            raise ValueError(f"options must be an Options, not {type(options).__name__}")
        given = attrs.asdict(options, filter=lambda _, value: value is not None) if options else {}
        merged = checks.evolve(self._plan.options, given | keywords, "option")
        return Prompt(self._engine, self._view, self._key, self._plan._replace(options=merged))

    def wait_if_busy(self, seconds: Duration) -> "Prompt":
        """Wait at most this long for the session or the pool. With 0, fail at once."""
        limit = checks.seconds(seconds, "wait_if_busy", zero=True)
        return Prompt(self._engine, self._view, self._key, self._plan._replace(wait_if_busy=limit))

    @overload
    async def call(self, *, output: None = None) -> Response[None]: ...

    @overload
    async def call(self, *, output: type[T], repairs: int = 2) -> Response[T]: ...

    async def call(self, *, output: type[Any] | None = None, repairs: int = 2) -> Response[Any]:
        """Run the turn and return its answer.

        If this is cancelled, the turn ends at once and the agent is told to stop.

        Args:
            output: An attrs class, dataclass or TypedDict. The agent is told its shape, and the
                value in its answer becomes `response.output`.
            repairs: How many times to ask again for a valid value, within the same turn.

        Raises:
            HarnessError: The cause of a failed turn, with the text so far as `partial`. It is
                `InvalidOutput` if no attempt gave a valid value.
            ValueError: The prompt is empty, or `output` has a type that JSON cannot hold.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        blocks, review = self._blocks(), None
        if output is not None:
            from .review import Review

            review = Review(output, repairs)
            blocks.append(review.request)
        session, turn = self._make_turn(blocks, review, collect=True)
        await session.carry_out(turn)
        said = turn.output
        assert said.outcome
        assert said.text is not None
        content = said.text.decode()
        if isinstance(said.outcome, Failed):
            said.outcome.cause.partial = content
            raise said.outcome.cause
        value = review.value if review else None
        return Response(content, said.outcome, value, tuple(said.attachments), tuple(said.refused))

    def stream(self) -> AbstractAsyncContextManager[Turn, None]:
        """Run the turn inside an `async with` block, which gives a `Turn` to iterate.

        Leaving the block in any way ends the turn at once, and tells the agent to stop. A failure
        is the turn's last event, and is not raised.

        Raises:
            ValueError: The prompt is empty.
        """
        return _Stream(self)

    def _blocks(self) -> list[Json]:
        self._engine.check_open()
        for block in self._plan.blocks:
            if not block.get("text", "").isspace():
                return list(self._plan.blocks)
        raise ValueError("the prompt is empty: give it text with prompt(text) or user(text)")

    def _make_turn(
        self, blocks: list[Json], review: follow_ups.Review | None, *, collect: bool
    ) -> tuple[Session, engine_turn.Turn]:
        view, (asked, options, wait_if_busy, _) = self._view, self._plan
        observer = None
        if view.settings.observer:
            text = "\n".join(block["text"] for block in asked if "text" in block)
            model = options.model or view.settings.model
            info = TurnInfo(view.runtime.id, self._key.name, self._key.principal, model, text)
            try:
                observer = view.settings.observer(info)
            except Exception:
                logger.exception("a turn's observer failed")
        turn = engine_turn.Turn(
            view, blocks, options, wait_if_busy, observer, review, collect=collect
        )
        return self._engine.session(self._key), turn


class _Stream:
    # A class, since a generator would put microseconds between leaving the block and the cancel.

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._turn: Turn | None = None

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Turn:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._turn:
            raise RuntimeError("a stream runs once: call stream() again for another turn")
        session, turn = self._prompt._make_turn(self._prompt._blocks(), None, collect=False)
        self._turn = Turn(session, turn)
        session.start(turn)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return self._turn

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        assert self._turn
        self._turn.cancel()
