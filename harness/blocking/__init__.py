"""The client for scripts, notebooks, threads and asyncio. Start at `open_client`.

Events, errors and settings are those of `harness`.
"""

from ._client import Client, open_client
from ._executor import Executor
from ._goose_lines import GooseLines
from ._prompt import Prompt
from ._sessions import Sessions
from ._stream import Turn

__all__ = ["Client", "Executor", "GooseLines", "Prompt", "Sessions", "Turn", "open_client"]
