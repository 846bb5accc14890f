"""Judges each answer of a typed turn."""

import functools
import json
from collections.abc import Callable
from typing import Any

from .._acp.codec import whole
from .._util import checks
from .._util.aliases import Json
from .._util.shapes import Mismatch, Shape, object_shape
from .._values.errors import InvalidOutput, LimitExceeded
from .._values.events import Completed, Failed, StopReason
from .._values.limits import MIB, TYPED_ANSWER_CHARACTERS
from .search import find

_ASK = "End your answer with exactly one JSON object, in a ```json block, that fits this schema:"
_REPAIR = (
    "Your answer could not be used ({}).\nReply with only one JSON object that fits this schema:"
)
_FINAL = (StopReason.REFUSAL, StopReason.PERMISSION_DENIED)


class Review:
    """One turn's attempts.

    Attributes:
        request: The block that tells the agent the shape.
        value: What was found, once the turn has completed.
    """

    value: Any = None

    def __init__(self, kind: Any, repairs: int) -> None:
        self._repairs = checks.count(repairs, "repairs", least=0)
        if not callable(kind) and type(kind).__module__ not in ("types", "typing"):
            raise ValueError(f"output must be a type, not an instance of {type(kind).__name__}")
        self._shape, self._schema = _described(kind)
        self._attempts = 0
        self.request = self._block(f"\n\n{_ASK}")

    def __call__(
        self, text: str, completed: Completed, mask: Callable[[str], str]
    ) -> list[Json] | Completed | Failed:
        self._attempts += 1
        if len(text) > TYPED_ANSWER_CHARACTERS:
            limit = TYPED_ANSWER_CHARACTERS // MIB
            return Failed(LimitExceeded(f"the text of a typed answer is over {limit} MiB"))
        try:
            self.value = find(text, self._shape)
        except Mismatch as mismatch:
            reason = mask(whole(str(mismatch)))
        else:
            return completed
        if completed.reason != StopReason.END_TURN:
            reason += f" (the answer stopped with {completed.reason})"
        if self._attempts <= self._repairs and completed.reason not in _FINAL:
            # The reason quotes the model, and an agent may read in the file that "@path" names.
            return [self._block(_REPAIR.format(reason.replace("@", r"\u0040")))]
        message = f"attempt {self._attempts} gave no valid output: {reason}"
        return Failed(InvalidOutput(message, text, reason))

    def _block(self, words: str) -> Json:
        return {"type": "text", "text": f"{words}\n{self._schema}"}


@functools.lru_cache(maxsize=128)
def _described(kind: Any) -> tuple[Shape, str]:
    shape = object_shape(kind)
    return shape, json.dumps(shape.schema, ensure_ascii=False)
