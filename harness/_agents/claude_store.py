"""A config folder for Claude that links to the user's config, which it then cannot change."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from . import launch, stand_in, stores
from .named_stores import lend, own_file

LOGIN = ".credentials.json"
STAND_IN_PREFIX = "acp-harness-"
_ID = re.compile(r"[\da-f-]{36}")
# By name, since most of what else is there holds the text of conversations.
_CONFIG = (
    *("settings.json", "*.md", "*.sh", "*.py", "*.js", "hooks", "scripts", "rules", "agents"),
    *("commands", "skills", "output-styles", "plugins/cache", "plugins/marketplaces"),
    *("plugins/installed_plugins.json", "plugins/known_marketplaces.json"),
)
_OF_THE_ACCOUNT = ("oauthAccount", "primaryApiKey", "customApiKeyResponses", "mcpServers", "env")
_OF_A_CONVERSATION = (
    *("projects/*/{}", "tasks/{}", "todos/{}-*", "file-history/{}", "session-env/{}"),
    *("debug/{}.txt", "projects/*/{}.jsonl"),
)


def furnish(theirs: Path, account: Path, store: Path) -> list[Path]:
    """Returns what Claude reads through links. The account's file has prompts too, so not that."""
    saved = {}
    with suppress(ValueError):
        saved = dict(json.loads(launch.text_of(account)))
    kept = {key: saved[key] for key in _OF_THE_ACCOUNT if key in saved}
    stand_in.replace(own_file(store, ".claude.json"), json.dumps(kept).encode())
    return lend(theirs, store, "", _CONFIG)


def share_conversations(theirs: Path, store: Path) -> list[Path]:
    """For a folder that stands in for the user's only to keep their config from being changed."""
    names = sorted({pattern.partition("/")[0] for pattern in _OF_A_CONVERSATION})
    for name in names:
        (theirs / name).mkdir(0o700, exist_ok=True)
    return lend(theirs, store, "", names)


def move(theirs: Path, store: Path, id: str) -> None:
    if not _ID.fullmatch(id):
        return
    for pattern in _OF_A_CONVERSATION:
        for path in list(theirs.glob(pattern.format(id))):
            to = own_file(store, str(path.relative_to(theirs)))
            if path.suffix == ".jsonl":
                stand_in.replace(to, _with_results_beside(to, path.read_bytes(), path, theirs))
            stores.move(path, to)


def mend(theirs: Path, id: str) -> None:
    """Before a conversation is reopened: the stand-in through which it names results is gone."""
    for path in theirs.glob(f"projects/*/{id}.jsonl") if _ID.fullmatch(id) else ():
        with suppress(OSError):
            text = path.read_bytes()
            if (mended := _with_results_beside(path, text, path, theirs)) != text:
                stand_in.replace(path, mended)


def _with_results_beside(place: Path, text: bytes, transcript: Path, theirs: Path) -> bytes:
    """It names the files of its long results, by way of the user's folder or a stand-in."""
    temporary = Path(tempfile.gettempdir(), STAND_IN_PREFIX).resolve()
    below = transcript.with_suffix("").relative_to(theirs)
    parts = tuple(re.escape(bytes(each)) for each in (theirs, temporary, below))
    results = bytes(place.with_suffix(""))
    return re.sub(rb"(?:%b|%b\w+)/%b" % parts, lambda _: results, text)
