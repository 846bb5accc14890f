"""The interface between the engine and one kind of agent."""

import abc
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol, TypeAlias

import trio

from .._acp.rpc import INVALID_PARAMS, NOT_FOUND
from .._transport.child import Command
from .._transport.link import Tap, Transport
from .._util.aliases import Json
from .._values.errors import AgentError, HarnessError
from .._values.policy import PermissionRequest
from .._values.secrets import Secrets
from .._values.settings import Settings
from . import stores

Endpoint: TypeAlias = Command | Transport | trio.abc.Stream
"""A child process to start, a transport of whole messages, or a stream of JSON lines."""

_GONE = re.compile(
    r"(session|conversation)\W*(\S+ )?(not found|does not exist)|(unknown|no such) session", re.I
)


class AgentSession(Protocol):
    """A session that has just been created, loaded or resumed."""

    @property
    def version(self) -> str:
        """The agent's version, or "" if it does not say."""

    async def request(self, method: str, params: Json) -> Json:
        """Call the agent, with the session's id added. Raises `AgentError` if it refuses."""


class Adapter:
    """Rewrites one session's traffic, so that the engine sees plain ACP.

    The plain methods are called from the connection's reader, so they must not block. Raising a
    `HarnessError` from `update` fails the running turn.
    """

    def __init__(self, emit: Callable[[Json], None]) -> None:
        self.emit = emit

    def opened(self, result: Json) -> None:
        """The session was created, loaded or resumed, with this answer."""

    async def set_up(self, session: AgentSession, params: Json) -> None:
        """Follow the call that opened the session, which had these `params`, with others."""

    def prompt(self, blocks: list[Json]) -> list[Json]:
        """A prompt is about to be sent. Returns its content blocks."""
        return blocks

    def update(self, update: Json) -> None:
        """A `session/update` arrived. `emit` what should stand in its place, if anything.

        An extension's notification comes here too, with its method as `sessionUpdate`.
        """
        self.emit(update)

    async def permission(
        self, request: PermissionRequest, params: Json
    ) -> PermissionRequest | None:
        """The agent asks permission, and `request` is how plain ACP reads its `params`.

        Returns what the policy should judge, or None for something that needs no permission.
        A terminal or a read that no request announced comes here too, with no `params`.
        """
        return request

    async def refused(self, request: PermissionRequest) -> str | Json | None:
        """A request was refused, and has yet to be answered: the time to tell the model why.

        Returns the message of an error to answer with, a whole result that allows nothing, or None
        for the agent's option to reject.
        """
        return None

    def answer(self, reply: Json | HarnessError) -> Json | HarnessError:
        """The prompt was answered. Returns the result or error that ends the turn."""
        return reply

    def has_finished(self) -> bool:
        """Whether all of an answered prompt's output has come, for an agent that answers early.

        This is asked after the answer, and then after each update, until it is true.
        """
        return True

    def stopped_at_refusal(self, reply: Json) -> bool:
        """Whether the agent gave this answer because of a refusal, without telling its model.

        This is asked only of a prompt that had a request refused, and was not cancelled. If it
        is true, a further prompt gives the model the reasons, and the turn goes on.
        """
        return reply.get("stopReason") == "cancelled"


class Runtime(abc.ABC):
    """How to reach one kind of agent, and its quirks. Only `id` and `connect` are required.

    Attributes:
        id: A short name, which `client.runtime_id` reports.
        secrets: Strings to mask in what the agent says back, besides those in the settings.
        mcp_is_per_session: False if one session's MCP servers show in the others of its process.
            None means unknown.
        message_ids_are_unique: False if a later turn may reuse the id of an earlier message.
        models_name_their_provider: True if the `provider` option is the first part of a model's
            value, as in "anthropic/claude".
        session_variable: The environment variable that tells the agent's commands their session's
            id. With one, the commands of a cancelled turn are ended for the agent.

        delivers_system_prompt: True if the runtime itself gives the agent `system_prompt`.
            Otherwise it goes in ACP's field, and an agent without that field is refused.
    """

    id: str
    secrets: Sequence[str] = ()
    delivers_system_prompt: bool = False
    mcp_is_per_session: bool | None = None
    message_ids_are_unique: bool = True
    models_name_their_provider: bool = False
    session_variable: str | None = None

    @property
    def store_key(self) -> str:
        """What stored session names are kept by. Agents that share it share conversations."""
        return self.id

    @abc.abstractmethod
    def connect(self, settings: Settings) -> AbstractAsyncContextManager[Endpoint]:
        """Yield the way to one new agent process. The block ends after that process has.

        Raise `AgentUnavailable`, naming the cause and the fix, if there is no such way.
        """

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Raise `ValueError` if this agent cannot run on these settings."""

    def client_capabilities(self, settings: Settings) -> Json:
        """What to offer this agent in `initialize`, beyond what every agent is offered."""
        return {}

    def before_open(self, settings: Settings, version: str) -> None:  # noqa: B027
        """Raise `AgentUnavailable` if no session may be opened as things stand on the disk."""

    def session_params(self, settings: Settings, params: Json) -> Json:
        """The parameters with which a session is created, loaded, resumed or forked."""
        return params

    def explain(self, error: AgentError) -> AgentError:
        """The error that stands for the agent's refusal of a session or a prompt."""
        return error

    def is_transient(self, error: HarnessError) -> bool:
        """Whether opening a session, which failed with this, is worth trying again for a while."""
        return False

    async def is_gone(self, error: AgentError, session: AgentSession, params: Json) -> bool:
        """Whether this refusal to load or resume says that the conversation no longer exists.

        Only then does its name forget it. `params` are those of the call that was refused.
        """
        # Not any "session not found": an MCP server's has the same words.
        about_it = error.code == INVALID_PARAMS or params["sessionId"] in f"{error} {error.data}"
        return error.code == NOT_FOUND or (about_it and bool(_GONE.search(f"{error} {error.data}")))

    def needs_own_store(self, settings: Settings) -> bool:
        """Whether, under these settings, its tools could reach the conversations that it stores.

        Each principal then gets a process and a store of their own.
        """
        return True

    def with_own_store(self, settings: Settings, folder: Path) -> Settings:
        """The settings under which it keeps its conversations in `folder`, and reaches no others.

        The folder's neighbours are other principals'. By default it becomes the agent's home.
        """
        return stores.with_own_home(settings, folder)

    async def move_to_own_store(
        self, settings: Settings, own: Settings, id: str, birthmark: str | None
    ) -> str | None:
        """Move a conversation from the shared store to that of `own`, and return its id there.

        With None it cannot be moved, and goes on in the shared store. One that lacks the
        `birthmark` that was recorded is another's, and must stay where it is.
        """
        return None

    async def birthmark(
        self, request: Callable[[str, Json], Awaitable[Json]], id: str
    ) -> str | None:
        """For an agent that reuses ids: what tells this conversation from another with its id."""
        return None

    def provider(self, settings: Settings) -> str | None:
        """The provider that `connect` fixes, for an agent that has no option for it."""
        return None

    def needs_relaunch_for_model(self, settings: Settings) -> bool:
        """True if a process knows only the model that `connect` gave it.

        A turn with another `model` then moves its conversation to a process started with that.
        """
        return False

    def modes(self, settings: Settings) -> Sequence[str]:
        """The only modes in which `permissions` holds, or none if it holds in all.

        A session is put in the first before any prompt, unless another of them is asked for.
        """
        return ()

    def match_option(
        self, settings: Settings, option: str, requested: str, offered: Mapping[str, str]
    ) -> str | None:
        """The agent's value for a requested model, mode or provider, or None if it has none.

        `offered` maps the values that the agent offers to their display names.
        """
        if requested in offered:
            return requested
        wanted = requested.casefold()
        near = [
            value
            for value, name in offered.items()
            if wanted in (value.casefold(), name.casefold(), value.casefold().partition("/")[2])
        ]
        return near[0] if len(near) == 1 else None

    def adapter(self, settings: Settings, emit: Callable[[Json], None]) -> Adapter | None:
        """A new `Adapter` for one session, or None if the agent's ACP needs no rewriting."""
        return None

    def tap(self, secrets: Secrets) -> Tap | None:
        """A listener for one new process's traffic, or None. `secrets` masks what it hears."""
        return None


def refuse_endpoint(settings: Settings) -> None:
    """For the `check` of a runtime that has no way to tell its agent where the model is."""
    if (given := settings.provider) and (given.base_url or given.api_key or given.headers):
        raise ValueError(
            "only a named agent can be given a Provider's base_url, api_key or headers: "
            "give them to this agent in its own terms, such as through `env`"
        )
