"""Fixtures that put a test under each back end, and a way to find a confined process."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from harness._sandbox import backends

NATIVE = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]


def use(name, monkeypatch):
    monkeypatch.setenv(backends.VARIABLE, name)
    if name != "none" and not backends.available():
        pytest.skip(f"{name} does not work here")
    return name


@pytest.fixture(params=NATIVE)
def backend(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture(params=[*NATIVE, "none"])
def backend_or_none(request, monkeypatch):
    return use(request.param, monkeypatch)


def descendant(pid):
    """The process that knows itself by this id, which under bubblewrap is not our id for it."""

    def own_id(process):
        if not os.path.exists("/proc"):
            return process.pid
        try:
            status = Path(f"/proc/{process.pid}/status").read_text()
        except OSError:
            return None
        return int(status.partition("NSpid:")[2].splitlines()[0].split()[-1])

    [found] = [p for p in psutil.Process().children(recursive=True) if own_id(p) == int(pid)]
    return found
