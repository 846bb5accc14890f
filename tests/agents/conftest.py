import os

import pytest

from harness.testing import ScriptedModel
from harness.testing._contract.rig import Rig

from ..conftest import need
from ..installs import AGENTS, FOLDER
from .subjects import subject_of


@pytest.fixture
def subject(install, monkeypatch):
    # OpenCode downloads ripgrep unless it is on PATH, and Codex's package brings one.
    ripgrep = next((FOLDER / need(AGENTS["codex"]).folder).glob("node_modules/@openai/**/rg"))
    monkeypatch.setenv("PATH", str(ripgrep.parent), prepend=os.pathsep)
    return subject_of(install)


@pytest.fixture
async def rig(subject, tmp_path):
    async with ScriptedModel().serving() as model:
        yield Rig(subject, model, tmp_path)
