"""The blocking client."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

import attrs
import trio

from .. import (
    Agent,
    ClientKeywords,
    HarnessInfo,
    HttpServer,
    McpAuth,
    Notice,
    PermissionRequest,
    Permissions,
    PlainKeywords,
    Policy,
    Question,
    QuestionCallback,
    Session,
    Settings,
    Statistics,
)
from .. import Client as TrioClient
from .. import open_client as open_trio_client
from ._loop import Loop
from ._prompt import Prompt
from ._sessions import Sessions

if TYPE_CHECKING:
    import httpx2

    _PlainAuth = Callable[[HttpServer, str | None], httpx2.Auth | Mapping[str, str] | None]

_CALLBACKS = ("permissions", "on_question", "mcp_auth")


class ViewKeywords(PlainKeywords, total=False):
    """The keywords of `Client.using`, for type checkers."""

    permissions: Permissions | Callable[[PermissionRequest], bool]
    on_question: QuestionCallback | Callable[[Question], Mapping[str, Any] | None] | None
    mcp_auth: "McpAuth | _PlainAuth | None"


class Keywords(ViewKeywords, ClientKeywords, total=False):
    """Those of `open_client`."""


class Client:
    """`harness.Client` with methods that block. Get one from `open_client`.

    Any number of threads may share it. Ctrl-C cancels the call that it interrupts. Using it after
    `close`, or in a process forked since it was opened, is a `trio.ClosedResourceError`.

    Attributes:
        sessions: Its named sessions and the agent's stored conversations.
        settings: What it was opened with.
        runtime_id: The agent's short name, such as "opencode".
    """

    def __init__(self, loop: Loop, client: TrioClient) -> None:
        self.sessions: Sessions = Sessions(loop, client.sessions)
        self.settings: Settings = client.settings
        self.runtime_id: str = client.runtime_id
        self._loop = loop
        self._client = client

    def prompt(self, text: str | None = None) -> Prompt:
        """Begin to describe a turn. `prompt(text)` is short for `prompt().user(text)`."""
        return Prompt(self._loop, self._client.prompt(text))

    def open_session(self, name: str, *, principal: str | None = None) -> Session:
        """Open a session without a turn, to see its `configuration`. Raises what a turn would."""
        return self._loop.run(lambda: self._client.open_session(name, principal=principal))

    def scoped(self, scope: str) -> "Client":
        """A view of this client with session names of its own. Closing a view does nothing."""
        return Client(self._loop, self._client.scoped(scope))

    def using(self, **keywords: Unpack[ViewKeywords]) -> "Client":
        """A view of this client with other settings, as `harness.Client.using` gives."""
        return Client(self._loop, self._client.using(**_with_async_callbacks(keywords, None)))

    def is_alive(self) -> bool:
        """False once the client is closed, or while its agent fails to start. True may be wrong."""
        return self._loop.run_sync(self._client.is_alive)

    def notices(self) -> list[Notice]:
        """The latest things that the agent reported outside its answers, oldest first."""
        return self._loop.run_sync(self._client.notices)

    def statistics(self) -> Statistics:
        """How many processes, sessions, running turns and waiting turns there are now."""
        return self._loop.run_sync(self._client.statistics)

    def harness_info(self) -> HarnessInfo | None:
        """What the agent calls itself, if it says. This starts it if none is running."""
        return self._loop.run(self._client.harness_info)

    def protocol_version(self) -> int:
        """The ACP version in use. This starts the agent if none is running."""
        return self._loop.run(self._client.protocol_version)

    def close(self) -> None:
        """Fail every thread's turns with `TurnCancelled`, and wait until nothing is left running.

        That takes at most a few seconds. Ctrl-C ends the wait, but the closing goes on.
        """
        if self._client is self._loop.client:
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_client(
    agent: Agent, settings: Settings | None = None, **keywords: Unpack[Keywords]
) -> Client:
    """Open a client as `harness.open_client` does, on a trio thread of its own.

    Use it in a `with` block, or call its `close`. One that is left open is closed when the program
    exits. A callback may be a plain function, which runs on a worker thread.

    Raises:
        ValueError: The agent or a setting is not valid.
    """
    loop = Loop(open_trio_client(agent, settings, **_with_async_callbacks(keywords, settings)))
    return Client(loop, loop.client)


def _with_async_callbacks(keywords: ViewKeywords, settings: Settings | None) -> dict[str, Any]:
    given: dict[str, Any] = dict(keywords)
    for name in _CALLBACKS:
        if value := given.get(name, getattr(settings, name, None)):
            given[name] = _made_async(value)
    return given


def _made_async(setting: Any) -> Any:
    if isinstance(setting, Policy):
        return attrs.evolve(setting, base=_made_async(setting.base))
    is_async = inspect.iscoroutinefunction(setting) or isinstance(setting, _OnAThread)
    return _OnAThread(setting) if callable(setting) and not is_async else setting


@attrs.frozen
class _OnAThread:
    """Equal for equal functions, so that equal views stay equal."""

    function: Callable[..., Any]

    async def __call__(self, *arguments: object) -> Any:
        [result] = await trio.to_thread.run_sync(
            lambda: [self.function(*arguments)],  # In a list, or trio would refuse a coroutine.
            abandon_on_cancel=True,
            # With trio's own, callbacks that wait for people would hold up the engine.
            limiter=trio.CapacityLimiter(1),
        )
        return await result if inspect.isawaitable(result) else result
