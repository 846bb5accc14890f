"""Settings with which a real agent touches nothing of the user's."""

from pathlib import Path
from typing import TYPE_CHECKING

from .. import Provider, SettingsKeywords
from .._util.aliases import StrPath

if TYPE_CHECKING:
    from ._model import ScriptedModel

_FOLDERS = {
    "HOME": "",
    "TMPDIR": "tmp",
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_CACHE_HOME": ".cache",
    "CODEX_HOME": ".codex",
    "CLAUDE_CONFIG_DIR": ".claude",
    "GEMINI_CLI_HOME": "",
    "GOOSE_PATH_ROOT": ".goose",
    "OPENCODE_CONFIG_DIR": ".config/opencode",
}
_SWITCHES = [
    *("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH"),
    *("OPENCODE_DISABLE_LSP_DOWNLOAD", "GOOSE_DISABLE_KEYRING", "GOOSE_TELEMETRY_OFF"),
    *("DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"),
]
_FILES = {
    # With this and a node_modules, OpenCode 1 starts no install. If it is stopped during one, it
    # leaves a lock that its next start waits a minute for.
    ".config/opencode/package-lock.json": (
        '{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}\n'
    ),
    # Codex and Gemini have no variables for updates and telemetry.
    ".codex/config.toml": (
        "check_for_update_on_startup = false\n"
        "analytics.enabled = false\n"
        "feedback.enabled = false\n"
        "features.plugins = false\n"  # Or it downloads their catalogue at every start.
    ),
    ".gemini/settings.json": (
        '{"general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},\n'
        ' "privacy": {"usageStatisticsEnabled": false}, "telemetry": {"enabled": false}}\n'
    ),
}


def scratch_env(home: StrPath) -> dict[str, str]:
    """The `env` setting for a real agent: a home in `home`, with updates and telemetry off.

    This creates the folders, and a few config files unless they are there.
    """
    root = Path(home).resolve()
    for folder in (*_FOLDERS.values(), ".gemini", ".config/opencode/node_modules"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name, text in _FILES.items():
        if not (root / name).exists():
            (root / name).write_text(text)
    return {
        **{name: str(root / folder) for name, folder in _FOLDERS.items()},
        **dict.fromkeys(_SWITCHES, "1"),
        "OPENCODE_CONFIG": "",
        "npm_config_offline": "true",  # OpenCode installs a package for plugins.
        "GOOSE_TELEMETRY_ENABLED": "false",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
    }


def scratch_settings(model: "ScriptedModel", home: StrPath) -> SettingsKeywords:
    """The keywords of `open_client` that put a real agent in `home`, on a model that is serving."""
    provider = Provider(base_url=model.base_url, api_key=model.api_key)
    return {"provider": provider, "model": model.models[0], "env": scratch_env(home)}
