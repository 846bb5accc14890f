"""The client for scripts, notebooks, threads and asyncio. Start at `open_client`.

Events, errors and settings are those of `harness`.
"""

from .client import Client, open_client
from .executor import Executor
from .prompt import Prompt
from .sessions import Sessions
from .turn import Turn

__all__ = ["Client", "Executor", "Prompt", "Sessions", "Turn", "open_client"]
