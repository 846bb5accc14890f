"""A recording's file: a header, then a line of JSON for each thing that crossed the wire."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = "acp-harness-recording"
VERSION = 2


class Header(NamedTuple):
    agent: str
    adapter: str | None  # "named" for a built-in runtime's, "custom" for the user's own.
    # In version 1 the presets judged otherwise, and no prompt followed a refusal.
    version: int = VERSION


class Entry(NamedTuple):
    process: int
    time: float
    kind: str  # "client" or "agent" for a message, "stray" for any other line, or "exit".
    body: Any


def write(path: Path, header: Header, entries: Iterable[Entry]) -> None:
    lines = [{"format": FORMAT, "version": VERSION} | header._asdict()]
    lines += [{"process": e.process, "time": round(e.time, 3), e.kind: e.body} for e in entries]
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    # Half a surrogate pair becomes the JSON escape that it came as.
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def read(path: Path) -> tuple[Header, list[Entry]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read the recording {path}: {error}") from None
    lines = (
        (number, parse(line)) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    )
    match next(lines, (0, None))[1]:
        case {"format": name, "version": version} if name == FORMAT and version not in (1, VERSION):
            raise ValueError(
                f"{path} is a recording of version {version!r}, and only 1 to {VERSION} can be "
                "read: record it again, or upgrade"
            )
        case {"format": name, "version": version, "agent": str(agent), "adapter": adapter} if (
            name == FORMAT
        ):
            header = Header(agent, adapter, version)
        case _:
            raise ValueError(f"{path} is not a recording: its first line is not the header of one")
    return header, [_entry(line, f"{path}, line {number}") for number, line in lines]


def parse(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _entry(line: Any, where: str) -> Entry:
    match line:
        case {"process": int(process), "time": int(time) | float(time), **rest} if len(rest) == 1:
            match rest:
                case (
                    {"client": {"method": str(), "params": dict()} | {"result": _} | {"error": _}}
                    | {"agent": dict()}
                    | {"stray": str()}
                    | {"exit": {"message": str(), "status": int() | None, "stderr": str()}}
                ):
                    kind, body = rest.popitem()
                    return Entry(process, time, str(kind), body)
    raise ValueError(f"{where} is cut short, or is not an entry of a recording")
