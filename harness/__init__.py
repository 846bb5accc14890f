"""Drive coding agents over the Agent Client Protocol from trio. Start at `open_client`."""

from ._agents import AGENTS, Agent, runtime_for
from ._agents.base import Adapter, AgentSession, Endpoint, Runtime
from ._agents.remote import OverTransport, WebSocket
from ._api.client import Client, open_client
from ._api.prompt import Prompt, Response
from ._api.sessions import Sessions
from ._api.stream import Turn
from ._host.judge import permits
from ._sandbox import describe as describe_sandbox
from ._transport.child import Command
from ._transport.link import Tap, Transport
from ._util.aliases import Duration, Json, StrPath
from ._values.errors import (
    AgentError,
    AgentUnavailable,
    AtCapacity,
    AuthRequired,
    ConnectionLost,
    HarnessError,
    InvalidOutput,
    LimitExceeded,
    SessionBusy,
    SessionLost,
    TurnCancelled,
    TurnTimeout,
    UnsupportedOperation,
    UnsupportedOption,
)
from ._values.events import (
    Attachment,
    Completed,
    ConfigChanged,
    ConfigOption,
    Cost,
    Diff,
    Event,
    Failed,
    Location,
    ModeChanged,
    Notice,
    PlanEntry,
    PlanUpdated,
    StopReason,
    Text,
    Thought,
    TokenUsage,
    ToolCallStarted,
    ToolCallUpdated,
    UsageUpdated,
    UserText,
)
from ._values.info import (
    Configuration,
    HarnessInfo,
    Operation,
    Resolution,
    Session,
    Statistics,
    StoredSession,
)
from ._values.keywords import (
    ClientKeywords,
    OptionsKeywords,
    PlainKeywords,
    SettingsKeywords,
    ViewKeywords,
)
from ._values.limits import MESSAGE_BYTES, MESSAGE_VALUES
from ._values.observer import TurnInfo, TurnObserver
from ._values.policy import Deny, PermissionRequest, Permissions, Policy, Preset, Rule
from ._values.pool import Pool
from ._values.provider import Provider
from ._values.questions import Question, QuestionCallback
from ._values.sandbox import Sandbox
from ._values.secrets import Secrets
from ._values.servers import HttpServer, McpAuth, StdioServer
from ._values.settings import Config, Options, Settings
from ._values.tools import ToolContext, ToolError, current_call
from ._version import __version__

__all__ = [
    "AGENTS",
    "MESSAGE_BYTES",
    "MESSAGE_VALUES",
    "Adapter",
    "Agent",
    "AgentError",
    "AgentSession",
    "AgentUnavailable",
    "AtCapacity",
    "Attachment",
    "AuthRequired",
    "Client",
    "ClientKeywords",
    "Command",
    "Completed",
    "Config",
    "ConfigChanged",
    "ConfigOption",
    "Configuration",
    "ConnectionLost",
    "Cost",
    "Deny",
    "Diff",
    "Duration",
    "Endpoint",
    "Event",
    "Failed",
    "HarnessError",
    "HarnessInfo",
    "HttpServer",
    "InvalidOutput",
    "Json",
    "LimitExceeded",
    "Location",
    "McpAuth",
    "ModeChanged",
    "Notice",
    "Operation",
    "Options",
    "OptionsKeywords",
    "OverTransport",
    "PermissionRequest",
    "Permissions",
    "PlainKeywords",
    "PlanEntry",
    "PlanUpdated",
    "Policy",
    "Pool",
    "Preset",
    "Prompt",
    "Provider",
    "Question",
    "QuestionCallback",
    "Resolution",
    "Response",
    "Rule",
    "Runtime",
    "Sandbox",
    "Secrets",
    "Session",
    "SessionBusy",
    "SessionLost",
    "Sessions",
    "Settings",
    "SettingsKeywords",
    "Statistics",
    "StdioServer",
    "StopReason",
    "StoredSession",
    "StrPath",
    "Tap",
    "Text",
    "Thought",
    "TokenUsage",
    "ToolCallStarted",
    "ToolCallUpdated",
    "ToolContext",
    "ToolError",
    "Transport",
    "Turn",
    "TurnCancelled",
    "TurnInfo",
    "TurnObserver",
    "TurnTimeout",
    "UnsupportedOperation",
    "UnsupportedOption",
    "UsageUpdated",
    "UserText",
    "ViewKeywords",
    "WebSocket",
    "__version__",
    "current_call",
    "describe_sandbox",
    "open_client",
    "permits",
    "runtime_for",
]

# So that reprs, tracebacks and pickles name the public place, which will not move.
for _name in __all__:
    if getattr(_value := globals()[_name], "__module__", "").startswith("harness."):
        _value.__module__ = __name__
