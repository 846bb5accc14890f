"""For the tests of one agent that must hold with each back end, and with none."""

import os

import pytest

from harness._sandbox.backends import VARIABLE, available


@pytest.fixture(params=["bubblewrap", "landlock", "none"])
def backend(request, monkeypatch):
    monkeypatch.setenv(VARIABLE, request.param)
    if request.param != "none" and not available():
        pytest.skip(f"{request.param} does not work here")
    return request.param


def holders(folder, secret):
    """The files under a folder that hold this text."""
    paths = (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)
    return [path for path in filter(os.path.isfile, paths) if secret.encode() in _bytes(path)]


def _bytes(path):
    with open(path, "rb") as file:
        return file.read()
