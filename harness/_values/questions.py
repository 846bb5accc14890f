"""The agent's questions to the user, which ACP calls elicitation."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import attrs


@attrs.frozen(kw_only=True)
class Question:
    """A form to fill in. `schema` is the JSON Schema of the answer, an object of plain values."""

    session: str | None
    principal: str | None
    message: str
    schema: Mapping[str, Any]


QuestionCallback: TypeAlias = Callable[[Question], Awaitable[Mapping[str, Any] | None]]
"""Returns the answer, or None to decline. It is cancelled when its turn ends."""
