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
    if not re.fullmatch(r"[\da-f-]{36}", id):
        return
    for pattern in _OF_A_CONVERSATION:
        for path in list(theirs.glob(pattern.format(id))):
            to = own_file(store, str(path.relative_to(theirs)))
            if path.suffix == ".jsonl":  # It names the files of its long results.
                stand_in.replace(to, _renamed(path, theirs, bytes(to.with_suffix(""))))
            stores.move(path, to)


def _renamed(transcript: Path, theirs: Path, results: bytes) -> bytes:
    """Its results were named by way of the user's folder, or of one that stood in for that."""
    temporary = Path(tempfile.gettempdir(), STAND_IN_PREFIX).resolve()
    below = transcript.with_suffix("").relative_to(theirs)
    parts = tuple(re.escape(bytes(each)) for each in (theirs, temporary, below))
    return re.sub(rb"(?:%b|%b\w+)/%b" % parts, lambda _: results, transcript.read_bytes())
