"""Takes secrets and local paths out of recorded traffic, and puts a replay's own paths in."""

import itertools
import json
import os
import re
import tempfile
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import Settings
from .._util.aliases import Json

_ESCAPE = "<harness:"
_PLACEHOLDER = re.compile(r"<harness:(\w*)>")
_SHORTEST_STUMP = 6
_STREAMED = ("text", "data", "delta")  # The fields that an agent may send in pieces.


def local_paths(settings: Settings) -> dict[str, str]:
    """The folders that differ between machines and between runs, by their placeholders' names."""
    home = os.path.expanduser("~")
    folders = {
        "workspace": settings.agent_workspace or str(settings.workspace),
        "home": home,
        "agent_home": settings.env.get("HOME", home),
        "temp": tempfile.gettempdir(),
    }
    paths: dict[str, str] = {}
    for name, folder in folders.items():
        path = Path(os.path.abspath(folder))
        # OpenCode gives paths without their first slash as titles.
        paths |= {name: str(path), f"{name}_url": path.as_uri(), f"{name}_bare": str(path)[1:]}
    return paths


def restore(text: str, paths: dict[str, str]) -> str:
    """Fill in the placeholders in a JSON text."""
    values = {name: json.dumps(path)[1:-1] for name, path in paths.items()} | {"": _ESCAPE}
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


class Mask:
    """Calling it gives a masked copy of a JSON value."""

    def __init__(self, paths: Iterable[tuple[str, str]], secrets: Iterable[str]) -> None:
        self._stand_ins = {_ESCAPE: f"{_ESCAPE}>"} | dict.fromkeys(filter(None, secrets), "***")
        patterns = {text: re.escape(text) for text in self._stand_ins}
        for name, path in paths:
            is_private = "/" in path and path.removeprefix("file://") not in ("/", "/tmp")
            if is_private and path not in patterns:
                self._stand_ins[path] = f"{_ESCAPE}{name}>"
                # A workspace at /app is no part of src/app, /apples or /app.py.
                before = r"(?<![\w.])" if path.count("/") == 1 else ""
                patterns[path] = rf"{before}{re.escape(path)}(?![\w-]|\.\w)"
        longest_first = sorted(patterns, key=len, reverse=True)
        self._pattern = re.compile("|".join(patterns[text] for text in longest_first))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            masked = self._pattern.sub(lambda match: self._stand_ins[match[0]], value)
            return self._without_stump(masked)
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return value

    def _without_stump(self, text: str) -> str:
        """goose cuts a long title short, which can leave the start of a path or a secret."""
        body = text.removesuffix("...").removesuffix("…")
        for whole in self._stand_ins if body != text else ():
            for length in range(min(len(whole), len(body)), _SHORTEST_STUMP - 1, -1):
                if whole != _ESCAPE and body.endswith(whole[:length]):
                    return f"{body[:-length]}***{text[len(body) :]}"
        return text

    def traffic(self, messages: Sequence[Any]) -> list[Any]:
        """Masked copies of one process's messages. A secret may be split over several updates."""
        masked = [self(message) for message in messages]
        streams: dict[object, list[tuple[str, Json, str]]] = defaultdict(list)
        breaks: Counter[str] = Counter()  # Text does not run on across a prompt or a tool call.
        for message, copy in zip(messages, masked, strict=True):
            match message:
                case {"method": "session/prompt", "params": {"sessionId": str(session)}}:
                    breaks[session] += 1
                case {"params": {"sessionId": str(session), "update": {**update}}}:
                    kind, call = update.get("sessionUpdate"), update.get("toolCallId")
                    breaks[session] += kind == "tool_call"
                    stream = repr((session, call or (kind, breaks[session])))
                    for place, *piece in _pieces(message, copy, ()):
                        streams[stream, place].append(tuple(piece))
        for pieces in streams.values():
            texts = self._across([text for text, _, _ in pieces])
            for (_, holder, key), text in zip(pieces, texts, strict=True):
                holder[key] = text
        return masked

    def _across(self, pieces: list[str]) -> list[str]:
        """Mask the text that the pieces make. A stand-in goes in the piece where it starts."""
        whole = "".join(pieces)
        ends = list(itertools.accumulate(map(len, pieces)))
        parts: list[list[str]] = [[] for _ in pieces]

        def keep(start: int, stop: int) -> None:
            while start < stop:
                index = bisect_right(ends, start)
                parts[index].append(whole[start : min(stop, ends[index])])
                start = ends[index]

        position = 0
        for match in self._pattern.finditer(whole):
            keep(position, match.start())
            parts[bisect_right(ends, match.start())].append(self._stand_ins[match[0]])
            position = match.end()
        keep(position, len(whole))
        return ["".join(part) for part in parts]


def _pieces(value: Any, copy: Any, place: tuple[object, ...]) -> Iterator[Any]:
    """Each streamed string in `value`: its place, itself, and its holder and key in `copy`."""
    if isinstance(value, list):
        value, copy = dict(enumerate(value)), dict(enumerate(copy))
    if isinstance(value, dict):
        for key in value.keys() & copy.keys():
            if key in _STREAMED and isinstance(value[key], str):
                yield (*place, key), value[key], copy, key
            else:
                yield from _pieces(value[key], copy[key], (*place, key))
