"""The description of one turn, and the three ways to run it."""

from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from .. import Attachment, Options, OptionsKeywords, Response
from .. import Prompt as TrioPrompt
from .._util.aliases import Duration, StrPath
from ._loop import Loop
from ._stream import Stream, Turn

T = TypeVar("T")


class Prompt:
    """One turn, described as by `harness.Prompt`. It is immutable, so threads may share it."""

    __slots__ = ("_loop", "_prompt")

    def __init__(self, loop: Loop, prompt: TrioPrompt) -> None:
        self._loop = loop
        self._prompt = prompt

    def session(self, name: str) -> "Prompt":
        """Run in a named conversation. Without one, the turn has a throwaway session."""
        return Prompt(self._loop, self._prompt.session(name))

    def principal(self, name: str | None) -> "Prompt":
        """Run on behalf of a user: in their own sessions, with their MCP credentials."""
        return Prompt(self._loop, self._prompt.principal(name))

    def user(self, text: str) -> "Prompt":
        """Append text. The agent gets each piece as a block of its own."""
        return Prompt(self._loop, self._prompt.user(text))

    def attach(
        self,
        source: StrPath | bytes | Attachment,
        *,
        mime_type: str | None = None,
        name: str | None = None,
    ) -> "Prompt":
        """Append a file, an image or a resource. A file is read now."""
        return Prompt(self._loop, self._prompt.attach(source, mime_type=mime_type, name=name))

    def options(
        self, options: Options | None = None, /, **keywords: Unpack[OptionsKeywords]
    ) -> "Prompt":
        """Override the client's timeouts, model, mode or provider, for this turn only."""
        return Prompt(self._loop, self._prompt.options(options, **keywords))

    def wait_if_busy(self, seconds: Duration) -> "Prompt":
        """Wait at most this long for the session or the pool. With 0, fail at once."""
        return Prompt(self._loop, self._prompt.wait_if_busy(seconds))

    @overload
    def call(self, *, output: None = None) -> Response[None]: ...

    @overload
    def call(self, *, output: type[T], repairs: int = 2) -> Response[T]: ...

    def call(self, *, output: type[Any] | None = None, repairs: int = 2) -> Response[Any]:
        """Run the turn and return its answer. Ctrl-C ends it, and tells the agent to stop.

        Raises:
            HarnessError: The cause of a failed turn, with the text so far as `partial`.
            ValueError: The prompt is empty, or `output` has a type that JSON cannot hold.
        """
        return self._loop.run(partial(self._prompt.call, output=output, repairs=repairs))

    @overload
    def submit(self, *, output: None = None) -> Future[Response[None]]: ...

    @overload
    def submit(self, *, output: type[T], repairs: int = 2) -> Future[Response[T]]: ...

    def submit(self, *, output: type[Any] | None = None, repairs: int = 2) -> Future[Response[Any]]:
        """Start the turn, and return the future of what `call` would return or raise.

        Cancelling the future ends the turn, however far it has got. Its callbacks may run on the
        client's thread, so they must not block.
        """
        return self._loop.submit(partial(self._prompt.call, output=output, repairs=repairs))

    def stream(self) -> AbstractContextManager[Turn, None]:
        """Run the turn inside a `with` block, which gives a `Turn` to iterate.

        Leaving the block in any way ends the turn at once, and tells the agent to stop. A failure
        is the turn's last event, and is not raised.

        Raises:
            ValueError: The prompt is empty.
        """
        return Stream(self._loop, self._prompt)
