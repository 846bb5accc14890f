"""The names of a few common types."""

import os
from datetime import timedelta
from typing import Any, TypeAlias

Duration: TypeAlias = float | timedelta | str
"""A number of seconds, a `timedelta`, or text such as "30s", "1h30m" or "PT30S"."""

Json: TypeAlias = dict[str, Any]
"""A JSON object."""

StrPath: TypeAlias = str | os.PathLike[str]
"""A path."""
