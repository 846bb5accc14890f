"""Where this library keeps its own files, so that agents can be kept from them."""

import os
import tempfile
from pathlib import Path

# For the whole program: one client's config is no business of another client's agent.
_loaded: set[Path] = set()


def remember(file: Path) -> None:
    """Note a file of config or tokens that is being loaded."""
    _loaded.add(Path(os.path.realpath(file)))


def loaded() -> list[Path]:
    return sorted(_loaded.copy())


def config_folder() -> Path:
    return _user_folder("XDG_CONFIG_HOME", ".config")


def state_folder() -> Path:
    return _user_folder("XDG_STATE_HOME", ".local/state")


def _user_folder(variable: str, default: str) -> Path:
    # The XDG specification has a relative path ignored. Here it would lead into the workspace.
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else Path.home() / default) / "acp-harness"


def temporary_stores() -> Path:
    """Holds the principals' stores of every client that has no `state_dir`."""
    return Path(tempfile.gettempdir(), f"acp-harness-stores-{os.getuid()}")


def make_temporary_stores() -> Path:
    """A new folder there, for one client."""
    (parent := temporary_stores()).mkdir(mode=0o700, exist_ok=True)
    if (status := parent.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{parent} is not this user's alone: remove it, or set state_dir")
    return Path(tempfile.mkdtemp(dir=parent))
