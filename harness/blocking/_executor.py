"""The calls of the goose buildpack's Java wrapper, for programs that are moving from it."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future

import trio

from .. import HarnessError, Options
from .._util import checks
from ._client import Client
from ._goose_lines import GooseLines
from ._prompt import Prompt
from ._stream import Turn


class Executor:
    """`GooseExecutor`'s methods over a blocking client, with any agent.

    A failed turn raises its `HarnessError`, except as JSON. A streaming method starts its turn at
    once, and closing or dropping its generator ends the turn. `resume` is ignored: a known name
    always continues its conversation, and a new name starts one.
    """

    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise ValueError("an Executor needs a client from harness.blocking.open_client")
        self._client = client

    def execute(self, prompt: str, options: Options | None = None) -> str:
        """The answer to one prompt, in a throwaway session."""
        return self._prompt(prompt, options).call().content

    def execute_async(self, prompt: str, options: Options | None = None) -> Future[str]:
        """As `execute`, but a future. Cancelling it ends the turn."""
        turn = self._prompt(prompt, options)

        async def answer() -> str:
            return (await turn._prompt.call()).content

        return turn._loop.submit(answer)

    def execute_streaming(
        self, prompt: str, options: Options | None = None
    ) -> Generator[str, None, None]:
        """As `execute`, but the pieces of the answer as they come."""
        return _stream(self._prompt(prompt, options), Turn.content)

    def execute_in_session(
        self, session_name: str, prompt: str, resume: bool = True, options: Options | None = None
    ) -> str:
        """The answer to a prompt in a named conversation."""
        return self._in_session(session_name, prompt, resume, options).call().content

    def execute_in_session_streaming(
        self, session_name: str, prompt: str, resume: bool = True, options: Options | None = None
    ) -> Generator[str, None, None]:
        """As `execute_in_session`, but the pieces of the answer as they come."""
        return _stream(self._in_session(session_name, prompt, resume, options), Turn.content)

    def execute_in_session_streaming_json(
        self, session_name: str, prompt: str, resume: bool = True, options: Options | None = None
    ) -> Generator[str, None, None]:
        """The turn as goose's JSON lines. The last is `complete`, after a failure too."""
        render = GooseLines(self._client.runtime_id).render
        return _stream(
            self._in_session(session_name, prompt, resume, options),
            lambda turn: (line for event in turn for line in render(event)),
        )

    def is_available(self) -> bool:
        """Whether the agent is running or can be started."""
        try:
            return bool(self._client.protocol_version())
        except (HarnessError, trio.ClosedResourceError):
            return False

    def get_version(self) -> str | None:
        """The agent's version, or None if it does not say or is not available."""
        try:
            info = self._client.harness_info()
        except (HarnessError, trio.ClosedResourceError):
            return None
        return info.version if info and info.version else None

    def _prompt(self, text: str, options: Options | None) -> Prompt:
        return self._client.prompt(checks.word(text, "the prompt")).options(options)

    def _in_session(self, name: str, text: str, resume: bool, options: Options | None) -> Prompt:
        if not isinstance(resume, bool):  # Options in its place would be ignored along with it.
            raise ValueError(
                f"resume must be True or False, not {type(resume).__name__}: "
                "give options by name, as options=..."
            )
        return self._prompt(text, options).session(name)


def _stream(prompt: Prompt, read: Callable[[Turn], Iterable[str]]) -> Generator[str, None, None]:
    def generate() -> Generator[str, None, None]:
        with prompt.stream() as turn:
            yield ""
            yield from read(turn)

    pieces = generate()
    next(pieces)  # So that the turn starts, or is refused, in the call itself.
    return pieces
