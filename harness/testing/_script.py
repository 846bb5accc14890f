"""A scripted agent's description, and where it keeps its conversations."""

import json
from collections.abc import Sequence
from pathlib import Path

import attrs

from ._steps import Step


@attrs.define
class Script:
    default: Sequence[Step]
    operations: Sequence[str]
    models: Sequence[str]
    modes: Sequence[str]
    page_size: int
    by_prompt: dict[str, Sequence[Step]] = attrs.Factory(dict)
    by_method: dict[str, Sequence[Step]] = attrs.Factory(dict)

    def steps_for(self, prompt: str) -> Sequence[Step]:
        triggers = [trigger for trigger in self.by_prompt if trigger in prompt]
        return self.by_prompt[max(triggers, key=len)] if triggers else self.default


class Conversations:
    """Each conversation's messages, as (role, text). They outlive any one process."""

    def __init__(self) -> None:
        self._messages: dict[str, list[tuple[str, str]]] = {}

    def ids(self) -> list[str]:
        return list(self._messages)

    def read(self, id: str) -> list[tuple[str, str]]:
        return self._messages[id]

    def append(self, id: str, messages: Sequence[tuple[str, str]]) -> None:
        self._messages.setdefault(id, []).extend(messages)

    def delete(self, id: str) -> None:
        del self._messages[id]


class ConversationFiles(Conversations):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def ids(self) -> list[str]:
        return sorted(path.name for path in self._folder.iterdir())

    def read(self, id: str) -> list[tuple[str, str]]:
        with self._existing(id).open() as file:
            return [tuple(json.loads(line)) for line in file]

    def append(self, id: str, messages: Sequence[tuple[str, str]]) -> None:
        with (self._folder / id).open("a") as file:
            file.writelines(json.dumps(message) + "\n" for message in messages)

    def delete(self, id: str) -> None:
        self._existing(id).unlink()

    def _existing(self, id: str) -> Path:
        if not id.isalnum() or not (path := self._folder / id).is_file():
            raise KeyError(id)
        return path
