"""Reads and writes text files for an agent that leaves that to its client."""

import os
from pathlib import Path

import trio

from .._acp.rpc import INVALID_PARAMS, NOT_FOUND, RequestError
from .._values.limits import MESSAGE_BYTES, MIB
from .._values.settings import Settings

_LARGEST = MESSAGE_BYTES // 8  # JSON can take six bytes for one.


async def read(settings: Settings, path: str, line: int | None, limit: int | None) -> str:
    return await trio.to_thread.run_sync(_read, path, line, limit)


async def write(settings: Settings, path: str, content: str) -> None:
    await trio.to_thread.run_sync(_write, path, content)


def _read(path: str, line: int | None, limit: int | None) -> str:
    if not os.path.isfile(path):  # A pipe or a device might never end.
        raise RequestError(NOT_FOUND, f"Resource not found: {path}")
    if os.path.getsize(path) > _LARGEST:
        raise RequestError(INVALID_PARAMS, f"{path} is over {_LARGEST // MIB} MiB")
    # Strictly, since an edit writes back what was read.
    with open(path, encoding="utf-8", newline="") as file:
        lines = file.readlines()
    return "".join(lines[max(line or 1, 1) - 1 :][:limit])


def _write(path: str, content: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise RequestError(INVALID_PARAMS, f"{path} is not a regular file")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode())
