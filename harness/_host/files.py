"""Reads and writes text files for an agent that leaves that to its client.

A path is real when it is judged. It is opened without following links, since the agent's commands
could have put one in its way since then.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

import trio

from .. import _sandbox
from .._acp.rpc import INVALID_PARAMS, NOT_FOUND, RequestError
from .._values.limits import MESSAGE_BYTES, MIB
from .._values.settings import Settings

_LARGEST = MESSAGE_BYTES // 8  # JSON can take six bytes for one.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


async def read(settings: Settings, path: str, line: int | None, limit: int | None) -> str:
    def read() -> list[str]:
        _check_reach(settings, path, change=False)
        if not os.path.isfile(path):
            raise RequestError(NOT_FOUND, f"Resource not found: {path}")
        # Strictly, since an edit writes back what was read.
        with open(path, encoding="utf-8", newline="", opener=_open) as file:
            if os.fstat(file.fileno()).st_size > _LARGEST:
                raise RequestError(INVALID_PARAMS, f"{path} is over {_LARGEST // MIB} MiB")
            return file.readlines()

    lines = await trio.to_thread.run_sync(read)
    return "".join(lines[max(line or 1, 1) - 1 :][:limit])


async def write(settings: Settings, path: str, content: str) -> None:
    def write() -> None:
        _check_reach(settings, path, change=True)
        if os.path.exists(path) and not os.path.isfile(path):
            raise RequestError(INVALID_PARAMS, f"{path} is not a regular file")
        data = content.encode()
        with open(path, "wb", opener=_open) as file:
            file.write(data)

    await trio.to_thread.run_sync(write)


def _check_reach(settings: Settings, path: str, *, change: bool) -> None:
    if not _sandbox.may_touch(settings, path, change=change):
        raise RequestError(INVALID_PARAMS, f"The sandbox keeps {path} out of reach.")


def _open(path: str, flags: int) -> int:
    folder = os.open("/", _FOLDER)
    try:
        for name in Path(path).parts[1:-1]:
            if flags & os.O_CREAT:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            folder, above = os.open(name, _FOLDER, dir_fd=folder), folder
            os.close(above)
        file = os.open(Path(path).name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=folder)
    finally:
        os.close(folder)
    if not stat.S_ISREG(os.fstat(file).st_mode):  # A pipe or a device might never end.
        os.close(file)
        raise RequestError(INVALID_PARAMS, f"{path} is not a regular file")
    return file
