"""The limits that all of a client's views share."""

import attrs
from attrs.converters import optional

from .._util import checks
from .._util.aliases import Duration


def _session_ttl(value: Duration) -> float:
    return checks.seconds(value, "session_ttl")


def _process_ttl(value: Duration) -> float:
    return checks.seconds(value, "process_ttl")


def _forget_after(value: Duration) -> float:
    return checks.seconds(value, "forget_after")


@attrs.frozen(kw_only=True)
class Pool:
    """How many agent processes, sessions and names there may be, and for how long.

    Attributes:
        max_processes: Processes that take sessions.
        sessions_per_process: 1 gives each session a process of its own.
        session_ttl: A named session that is idle for this long is closed on the agent. Its name
            is kept, and the name's next turn continues the conversation.
        process_ttl: A process that holds no session for this long is stopped.
        warm: This many processes start with the client, and are not stopped for being idle.
        forget_after: A name that is idle for this long is forgotten. None keeps it until `close`.
        max_names: The names that one principal may have. A further one is a `LimitExceeded`.
    """

    max_processes: int = 4
    sessions_per_process: int = 32
    session_ttl: float = attrs.field(default=3600, converter=_session_ttl)
    process_ttl: float = attrs.field(default=300, converter=_process_ttl)
    warm: int = 0
    forget_after: float | None = attrs.field(default=None, converter=optional(_forget_after))
    max_names: int = 100_000

    def __attrs_post_init__(self) -> None:
        for name in ("max_processes", "sessions_per_process", "max_names"):
            checks.count(getattr(self, name), name, least=1)
        if checks.count(self.warm, "warm", least=0) > self.max_processes:
            raise ValueError(f"warm={self.warm} is more than max_processes={self.max_processes}")
