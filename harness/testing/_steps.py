"""What a `ScriptedAgent` can do, well and badly. A script is a sequence of these."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs


@attrs.frozen
class Say:
    """Send text, `repeat` times (`math.inf` is allowed), waiting `pause` seconds after each."""

    text: str
    repeat: float = 1
    pause: float = 0
    message_id: str | None = None


@attrs.frozen
class Think:
    """Send a thought."""

    text: str


@attrs.frozen
class Echo:
    """Say the prompt."""


@attrs.frozen
class Recall:
    """Say the conversation's earlier prompts, joined by " | "."""


@attrs.frozen
class SayOptions:
    """Say the session's model and mode, with a space between."""


@attrs.frozen
class Tool:
    """Report a tool call, and then its end."""

    title: str
    kind: str = "other"
    input: Any = None
    output: str = ""
    status: str = "completed"


@attrs.frozen
class Ask:
    """Ask permission for a tool call, and go on with the steps in `allowed` or in `refused`."""

    title: str
    kind: str = "execute"
    input: Any = None
    paths: Sequence[str] = ()
    allowed: "Sequence[Step]" = ()
    refused: "Sequence[Step]" = ()
    options: Sequence[str] = ("allow_always", "allow_once", "reject_once")


@attrs.frozen
class Call:
    """Send any request for this session. With `wait`, say its answer as JSON."""

    method: str
    params: Mapping[str, Any] = attrs.Factory(dict)
    wait: bool = True


@attrs.frozen
class Update:
    """Send any `session/update`."""

    update: Any


@attrs.frozen
class Write:
    """Write bytes to stdout or stderr as they are, `repeat` times."""

    data: bytes
    repeat: float = 1
    stderr: bool = False


@attrs.frozen
class Sleep:
    """Do nothing for a while: by default, until cancelled."""

    seconds: float = math.inf


@attrs.frozen
class Stop:
    """Answer the prompt. Any steps after this one are late output."""

    reason: str = "end_turn"
    usage: Mapping[str, int] | None = None


@attrs.frozen
class Answer:
    """Answer the request with any result."""

    result: Any


@attrs.frozen
class Fail:
    """Answer the request with an error."""

    message: str = "scripted failure"
    code: int = -32603
    data: Any = None


@attrs.frozen
class IgnoreCancels:
    """From here on in this turn, miss this many cancels."""

    count: float = math.inf


@attrs.frozen
class OnCancel:
    """From here on in this turn, take these steps when cancelled, before answering."""

    steps: "Sequence[Step]"


@attrs.frozen
class StopReading:
    """Never read stdin again."""


@attrs.frozen
class Exit:
    """End the agent's process."""

    status: int = 1


Step: TypeAlias = (
    Say
    | Think
    | Echo
    | Recall
    | SayOptions
    | Tool
    | Ask
    | Call
    | Update
    | Write
    | Sleep
    | Stop
    | Answer
    | Fail
    | IgnoreCancels
    | OnCancel
    | StopReading
    | Exit
)
