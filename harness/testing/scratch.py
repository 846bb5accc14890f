"""An environment in which a real agent touches nothing of the user's."""

from pathlib import Path

from ..settings import StrPath


def scratch_env(home: StrPath) -> dict[str, str]:
    """The `env` setting for a real agent: a home in `home`, with updates and telemetry off."""
    root = Path(home).resolve()
    folders = {
        "HOME": root,
        "TMPDIR": root / "tmp",
        "XDG_CONFIG_HOME": root / ".config",
        "XDG_DATA_HOME": root / ".local/share",
        "XDG_STATE_HOME": root / ".local/state",
        "XDG_CACHE_HOME": root / ".cache",
    }
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    return {name: str(folder) for name, folder in folders.items()} | {
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    }
