"""A turn's further prompts: going on after a refusal, and repairing a typed answer."""

from collections.abc import Callable
from typing import TypeAlias

from .._util.aliases import Json
from .._values.events import Completed, StopReason, TokenUsage, total_usage
from .output import Outcome, Output

Review: TypeAlias = Callable[[str, Completed, Callable[[str], str]], list[Json] | Outcome]
"""Judges the collected text, given a mask for secrets. Returns the outcome, or a further prompt."""


_MOST_AFTER_REFUSALS = 3
_GO_ON = (
    "The client's permission policy refused what you last tried:\n{}\n"
    "Go on with the task in a way that the policy allows, or say what you could not do."
)


class FollowUps:
    told = 0  # How many of the turn's refusals came before the latest prompt.

    def __init__(self, output: Output, review: Review | None) -> None:
        self._output = output
        self._review = review
        self._usage: TokenUsage | None = None
        self._after_refusals = 0
        self._is_repair = False

    def prompted(self) -> None:
        self.told = len(self._output.refused)
        if self._is_repair and self._output.text:
            self._output.text.clear()

    def after(self, completed: Completed, mask: Callable[[str], str]) -> list[Json] | Outcome:
        self._usage = total_usage(self._usage, completed.usage)
        gave_up = completed.reason is StopReason.PERMISSION_DENIED
        self._is_repair = not gave_up
        if gave_up and self._after_refusals < _MOST_AFTER_REFUSALS:
            self._after_refusals += 1
            reasons = dict.fromkeys(each.reason for each in self._output.refused[self.told :])
            lines = "\n".join(f"- {reason:.1000}" for reason in list(reasons)[:20])
            # A reason may quote the model, and an agent may read in the file that "@path" names.
            return [{"type": "text", "text": _GO_ON.format(mask(lines).replace("@", "(at)"))}]
        completed = Completed(completed.reason, self._usage)
        if self._review and self._output.text is not None:
            return self._review(self._output.text.decode(), completed, mask)
        return completed
