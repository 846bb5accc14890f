"""Cuts a recording into exchanges: a request of the client's, and all that followed from it.

An exchange is found by what was asked and by the earlier prompts of its conversation. So it does
not matter in which order, or on which process, a replay's sessions happen to run.
"""

import difflib
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import attrs

from .._util.aliases import Json
from ._tape import Entry

# The other parameters hold ports, temporary files and settings, which differ from run to run.
_COMPARED = ("prompt", "configId", "value", "modeId", "modelId", "cursor")
_TELL_HISTORY = ("session/prompt", "session/load")
_DIFF_LINES = 60


class Key(NamedTuple):
    method: str
    asked: str
    history: int


@attrs.define
class Exchange:
    """`steps` are the agent's lines and the client's cancels and answers, after `request`."""

    request: Entry
    steps: list[Entry] = attrs.Factory(list)
    used: bool = False


class Histories:
    """Gives each conversation a number that stands for its prompts so far."""

    def __init__(self) -> None:
        self._by_session: dict[str, int] = {}

    def __contains__(self, session: str) -> bool:
        return session in self._by_session

    def key(self, request: Json) -> Key:
        params = request["params"]
        asked = canonical({name: params[name] for name in _COMPARED if name in params})
        session = str(params.get("sessionId", ""))
        # One that was stored before the recording is known only by its id.
        return Key(request["method"], asked, self._by_session.get(session, hash(session)))

    def advance(self, key: Key, session: str) -> None:
        """A session was prompted, or came from a request to create or fork one."""
        self._by_session[session] = hash(key)


class Exchanges:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_key: dict[Key, list[Exchange]] = defaultdict(list)
        histories = Histories()
        # The exchange that a message belongs to, by what it refers to in its process.
        owners: dict[Hashable, Exchange] = {}
        for entry in entries:
            process, _, kind, message = entry
            if kind in ("stray", "exit"):
                message = {}
            method, id = message.get("method"), repr(message.get("id"))
            params = message["params"] if isinstance(message.get("params"), dict) else {}
            session = str(params.get("sessionId", ""))
            if kind == "client" and method and "id" in message:
                key, exchange = histories.key(message), Exchange(entry)
                self._by_key[key].append(exchange)
                if method == "session/prompt":
                    histories.advance(key, session)
                for name in [None, ("client", id), ("session", session or None)]:
                    owners[process, name] = exchange
                continue
            if method == "$/cancel_request":
                about = ("agent", repr(params.get("requestId")))
            elif method:
                about = ("session", session)
            else:
                about = ("agent" if kind == "client" else "client", id)
            if owner := owners.get((process, about)) or owners.get((process, None)):
                owner.steps.append(entry)
                if method and "id" in message:
                    owners[process, ("agent", id)] = owner
                elif created := new_session(owner, entry):
                    histories.advance(histories.key(owner.request.body), created)
                    owners[process, ("session", created)] = owner

    def take(self, key: Key) -> Exchange | None:
        """The first unused exchange for a request. Any but a prompt's may be used again."""
        found = self._by_key.get(key, [])
        if not found and key.method not in _TELL_HISTORY:
            found = next((each for other, each in self._by_key.items() if other[:2] == key[:2]), [])
        exchange = next((each for each in found if not each.used), None)
        if exchange is None and found and key.method != "session/prompt":
            exchange = found[-1]
        if exchange:
            exchange.used = True
        return exchange

    def explain(self, key: Key) -> str:
        """Why `take` found nothing."""
        what = "prompt" if key.method == "session/prompt" else f"{key.method} request"
        if times := len(self._by_key.get(key, [])):
            return f"the recording has this {what} {times} time(s), and they are used up"
        others = {other: each for other, each in self._by_key.items() if other.method == key.method}
        here = [other for other in others if other.history == key.history]
        if any(other.asked == key.asked for other in others):
            problem = f"the recording has this {what} only after other prompts in its session"
        else:
            problem = f"the {what} differs from the recording"
        if not here:
            return f"{problem}, which has none at this point:\n" + "\n".join(_lines(key.asked))
        unused = [other for other in here if not all(each.used for each in others[other])]
        words = set(key.asked.split())
        nearest = min(unused or here, key=lambda other: len(words ^ set(other.asked.split())))
        return f"{problem}:\n{difference(nearest.asked, key.asked)}"


def answers(exchange: Exchange, step: Entry) -> bool:
    """Whether a step is the agent's answer to the exchange's request."""
    is_answer = step.kind == "agent" and step.body.get("method") is None
    return is_answer and step.body.get("id") == exchange.request.body["id"]


def new_session(exchange: Exchange, step: Entry) -> str | None:
    """The id that a step gives to a created or forked session."""
    if exchange.request.body["method"] in ("session/new", "session/fork"):
        match step.body:
            case {"result": {"sessionId": str(id)}} if answers(exchange, step):
                return id
    return None


def canonical(value: Json) -> str:
    return json.dumps(value, sort_keys=True)


def difference(recorded: str, replayed: str) -> str:
    """A diff of two JSON objects, with a prompt's text as its own lines."""
    sides = _lines(recorded), _lines(replayed)
    lines = list(difflib.unified_diff(*sides, "recorded", "now", lineterm=""))
    return "\n".join(lines[:_DIFF_LINES] + ["..."] * (len(lines) > _DIFF_LINES))


def _lines(text: str) -> list[str]:
    value: Any = json.loads(text)
    lines: list[str] = []
    for number, block in enumerate(value.get("prompt") or [value]):
        lines += ["(next block)"] * (number > 0)
        lines += block["text"].split("\n") if "text" in block else [f"{json.dumps(block):.2000}"]
    return lines
