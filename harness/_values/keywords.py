"""Settings and options as keywords, for type checkers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypedDict

from .._util.aliases import Duration, StrPath
from .observer import Observer
from .policy import Permissions
from .pool import Pool
from .provider import Provider
from .questions import QuestionCallback
from .sandbox import Sandbox
from .servers import McpAuth, McpServer

OnUnsupported: TypeAlias = Literal["fail", "warn", "ignore"]


class PlainKeywords(TypedDict, total=False):
    """A view's settings that take no async function, which the blocking client shares."""

    workspace: StrPath
    agent_workspace: str | None
    timeout: Duration
    idle_timeout: Duration | None
    cancel_grace: Duration
    start_timeout: Duration
    model: str | None
    mode: str | None
    provider: str | Provider | None
    on_unsupported: OnUnsupported
    sandbox: Sandbox | bool | None
    trust_workspace: bool
    system_prompt: str | None
    mcp_servers: Iterable[McpServer]
    tools: Iterable[Callable[..., Any]]
    observer: Observer | None
    env: Mapping[str, str]
    executable: StrPath | None
    agent_config: Mapping[str, Any]


class ClientKeywords(TypedDict, total=False):
    """The settings that all of a client's views share."""

    pool: Pool
    state_dir: StrPath | None


class ViewKeywords(PlainKeywords, total=False):
    """The keywords of `Client.using`."""

    permissions: Permissions
    mcp_auth: McpAuth | None
    on_question: QuestionCallback | None


class SettingsKeywords(ViewKeywords, ClientKeywords, total=False):
    """`Settings` as the keywords of `open_client`."""


class OptionsKeywords(TypedDict, total=False):
    """`Options` as the keywords of `Prompt.options`."""

    timeout: Duration | None
    idle_timeout: Duration | None
    model: str | None
    mode: str | None
    provider: str | None
