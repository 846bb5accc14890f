"""Records the traffic of any agent."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import Any

import trio

from .. import (
    AGENTS,
    MESSAGE_VALUES,
    Agent,
    Endpoint,
    HarnessError,
    Runtime,
    Secrets,
    Settings,
    Tap,
    runtime_for,
)
from .._util import checks
from .._util.aliases import StrPath
from .._util.json_values import has_more_values
from . import _tape as tape
from ._masking import Mask, local_paths

_OPENING = ("session/new", "session/load", "session/resume", "session/fork")


class Wrapper(Runtime):
    """Is another runtime in every part of the interface that a subclass does not define."""

    def __init__(self, wrapped: Runtime) -> None:
        self.wrapped = wrapped

    def __getattribute__(self, name: str) -> Any:
        in_interface = name == "id" or (name in vars(Runtime) and not name.startswith("__"))
        if in_interface and name not in vars(type(self)):
            return getattr(self.wrapped, name)
        return super().__getattribute__(name)


@contextmanager
def record(agent: Agent, path: StrPath, *, secrets: Iterable[str] = ()) -> Iterator[Runtime]:
    """Give an agent for `open_client`, whose traffic is written to `path` when the block ends.

    The file is replaced however the block ends, unless the agent was never started.

    Args:
        agent: Whatever `open_client` takes.
        path: The file for `replay`. Its folder is created.
        secrets: Strings to mask, besides the client's own secrets and local paths.

    Raises:
        ValueError: The agent is not valid.
        OSError: The file cannot be written.
    """
    file = checks.path(path, "path")
    recorder = _Recorder(runtime_for(agent), check_secrets(secrets))
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield recorder
    finally:
        recorder.save(file)


def check_secrets(secrets: Iterable[str]) -> list[str]:
    if isinstance(secrets, str):
        raise ValueError("secrets must be a list of strings, not one string")
    return [checks.word(secret, "a secret") for secret in secrets]


class _Recorder(Wrapper):
    def __init__(self, wrapped: Runtime, secrets: list[str]) -> None:
        super().__init__(wrapped)
        self._given_secrets = secrets
        self._secrets: list[Secrets] = []  # Of each process. A client learns more as it runs.
        self._paths: dict[tuple[str, str], None] = {}
        self._heard: list[tape.Entry] = []

    def connect(self, settings: Settings) -> AbstractAsyncContextManager[Endpoint]:
        self._paths |= dict.fromkeys(local_paths(settings).items())
        return self.wrapped.connect(settings)

    def tap(self, secrets: Secrets) -> Tap:
        self._secrets.append(secrets)
        return _Notes(len(self._secrets), self._heard, self.wrapped.tap(secrets))

    def save(self, path: Path) -> None:
        if not self._heard:
            return
        known = (secret for secrets in self._secrets for secret in secrets.known)
        mask = Mask(self._paths, {*self._given_secrets, *known})
        entries = [_decoded(entry) for entry in self._heard if entry.body]
        bodies = mask.traffic([self._secrets[each.process - 1](each.body) for each in entries])
        masked = (entry._replace(body=body) for entry, body in zip(entries, bodies, strict=True))
        tape.write(path, tape.Header(self.id, _adapter(self.wrapped)), masked)


class _Notes:
    """A `Tap` that notes one process's traffic, and passes it on to the agent's own."""

    def __init__(self, process: int, heard: list[tape.Entry], inner: Tap | None) -> None:
        self._process = process
        self._heard = heard
        self._inner = inner
        self._start = trio.current_time()

    def sent(self, line: bytes) -> None:
        self._note("client", line)
        if self._inner:
            self._inner.sent(line)

    def received(self, line: bytes) -> None:
        self._note("agent", line)
        if self._inner:
            self._inner.received(line)

    def ended(self, error: HarnessError) -> None:
        status, stderr = getattr(error, "exit_status", None), getattr(error, "stderr", "")
        self._note("exit", {"message": error.args[0], "status": status, "stderr": stderr})
        if self._inner:
            self._inner.ended(error)

    def _note(self, kind: str, body: object) -> None:
        self._heard.append(tape.Entry(self._process, trio.current_time() - self._start, kind, body))


def _decoded(entry: tape.Entry) -> tape.Entry:
    if entry.kind == "exit":
        return entry
    text = entry.body.decode(errors="replace")
    if len(text) > MESSAGE_VALUES and has_more_values(entry.body, MESSAGE_VALUES):
        return entry._replace(kind="stray", body=text)  # A replay refuses it too.
    match message := tape.parse(text):
        case {"method": method, "params": {**params}} if method in _OPENING:
            # The rest is MCP servers, with their credentials, and the user's instructions.
            message["params"] = {key: params[key] for key in ("sessionId", "cwd") if key in params}
        case {"method": str(method), "params": {**params}} if "id" not in message:
            # No session hears these, and some name the user's account.
            if "sessionId" not in params and method != "$/cancel_request":
                message["params"] = {}
        case dict():
            pass
        case _:
            return entry._replace(kind="stray", body=text)
    return entry._replace(body=message)


def _adapter(runtime: Runtime) -> str | None:
    kind = type(runtime)
    if runtime.id in AGENTS and kind is type(runtime_for(runtime.id)):
        return "named"
    return None if kind.adapter is Runtime.adapter else "custom"
