"""Moves a conversation from one of Gemini's stores to another."""

import glob
import json
from contextlib import suppress
from pathlib import Path

from . import stand_in, stores
from .launch import text_of

_ROOT = ".project_root"  # By which it knows a workspace's folder, whatever that is called.


def move(shared: Path, own: Path, id: str) -> None:
    whole, short = glob.escape(id), glob.escape(id[:8])
    for project in (marker.parent for marker in shared.glob(f"*/{_ROOT}")):
        chats = project.glob(f"chats/session-*-{short}.json*")
        parts = [*project.glob(whole), *project.glob(f"*/*{whole}*")]
        parts += [chat for chat in chats if id in text_of(chat)[:200]]
        if parts:
            _drop_prompts(project / "logs.json", id)
            name = _name_in(own, project)
            for part in parts:
                stores.move(part, stores.place_in(own, name / part.relative_to(project)))


def _name_in(own: Path, project: Path) -> Path:
    root = text_of(project / _ROOT)
    for marker in own.glob(f"*/{_ROOT}"):
        if text_of(marker) == root:
            return marker.parent.relative_to(own)
    name = project.name
    while (own / name).exists():
        name += "-1"
    stand_in.replace(stores.place_in(own, f"{name}/{_ROOT}"), root.encode())
    return Path(name)


def _drop_prompts(history: Path, id: str) -> None:
    """Those of a conversation that began in its terminal."""
    with suppress(ValueError):
        prompts = json.loads(text_of(history))
        if (rest := [each for each in prompts if each.get("sessionId") != id]) != prompts:
            stand_in.replace(history, json.dumps(rest).encode())
