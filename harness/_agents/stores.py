"""A store of conversations for one principal, for an agent whose folders are not known."""

from pathlib import Path

import attrs

from .. import _sandbox
from .._sandbox.home import XDG
from .._util import own_files
from .._values import protected
from .._values.settings import Settings


def with_own_home(settings: Settings, folder: Path) -> Settings:
    home = protected.home(settings)
    moved = {
        name: str(folder / Path(value).relative_to(home))
        for name, value in settings.env.items()
        if name.endswith(("HOME", "_DIR", "_ROOT")) and Path(value).is_relative_to(home)
    }
    usual = {variable: str(folder / place) for variable, place in XDG.items()}
    own = attrs.evolve(settings, env={**settings.env, **moved, **usual, "HOME": str(folder)})
    return kept_apart(own, folder, [])


def kept_apart(settings: Settings, folder: Path, shared: list[Path]) -> Settings:
    """The settings, confined to keep the shared store and other principals' out of reach."""
    if settings.sandbox is False:
        return settings
    hidden = [folder.parent, own_files.temporary_stores(), *shared]
    return _sandbox.apart(settings, hidden=hidden, own=[folder])
