import os

import attrs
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
    subject = subject_of(install)
    return (
        attrs.evolve(subject, shell_login=gemini_shell) if install.runtime == "gemini" else subject
    )


def gemini_shell(model):
    address = model.base_url.removesuffix("/v1")
    return {"GEMINI_API_KEY": model.api_key, "GOOGLE_GEMINI_BASE_URL": address}


@pytest.fixture
async def rig(subject, tmp_path):
    async with ScriptedModel().serving() as model:
        yield Rig(subject, model, tmp_path)
