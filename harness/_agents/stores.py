"""A principal's own store, and the home that it is for an agent whose folders are not known."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import attrs

from .. import _sandbox
from .._host.environment import environment
from .._sandbox import programs
from .._sandbox.home import CERTIFICATES, XDG
from .._sandbox.plan import SEARCHED
from .._sandbox.reach import Listed
from .._values import protected
from .._values.errors import AgentUnavailable
from .._values.sandbox import Sandbox
from .._values.settings import Settings

_UNMOVED = ("PATH", "SHELL", "TMPDIR")


def kept_apart(settings: Settings, folder: Path, shared: list[Path]) -> Settings:
    """The settings, confined to keep the shared store and other principals' out of reach."""
    return _sandbox.apart(settings, folder, [folder.parent, *shared])


def place_in(folder: Path, name: Path | str) -> Path:
    """Where we may put a file in a principal's store, in which they may have put links."""
    path = folder / name
    if not _really_in(path.parent, folder):
        raise AgentUnavailable(f"a link on the way to {path} leads out of {folder}: remove it")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    return path


def _really_in(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def move(path: Path, to: Path) -> None:
    """As a rename, between file systems too. It can be repeated after a crash."""
    if not to.exists():  # Or it was copied whole, and only the removal was cut short.
        _remove(draft := to.with_name(f".{to.name}.part"))
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, draft, symlinks=True)
        else:
            shutil.copy2(path, draft, follow_symlinks=False)
        draft.replace(to)
    _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def with_own_home(settings: Settings, folder: Path) -> Settings:
    """What is in reach in the user's home is linked at the same place in this one."""
    home = protected.home(settings)
    given = settings.sandbox if isinstance(settings.sandbox, Sandbox) else Sandbox()
    places = {home: folder}  # The deepest comes first.
    env = environment(settings)
    for variable, usual in XDG.items():
        if not (base := Path(env.get(variable) or home)).is_relative_to(home):
            places = {base: folder / usual} | places

    def moved(path: Path) -> Path | None:
        found = (to / path.relative_to(at) for at, to in places.items() if path.is_relative_to(at))
        return None if ".." in path.parts else next(found, None)

    own = dict(settings.env)
    for name, value in env.items():
        path = Path(os.path.normpath(value))
        is_work = path.is_relative_to(settings.workspace) and not home.is_relative_to(
            settings.workspace
        )
        is_code = name in _UNMOVED or SEARCHED.fullmatch(name) or value.endswith(CERTIFICATES)
        if not (is_work or is_code) and (place := moved(path)):
            own[name] = str(place)
    for path in sorted({*given.read, *given.write, *_for_programs(home, env.get("PATH", ""))}):
        if place := moved(path):
            _link(path, place, folder)
    own_home = attrs.evolve(settings, env=own | {"HOME": str(folder)})
    return _sandbox.apart(own_home, folder, [folder.parent], home)


def _link(path: Path, place: Path, folder: Path) -> None:
    """A file that the principal already has there stays, such as a refreshed token."""
    with suppress(AgentUnavailable, OSError):
        # Below a link that was made earlier is the user's own tree, which may be huge.
        if place.is_dir() and not place.is_symlink() and _really_in(place, folder):
            for each in path.iterdir():
                _link(each, place / each.name, folder)
        elif path.exists() and not os.path.lexists(place):
            place_in(folder, place.relative_to(folder)).symlink_to(path)


def _for_programs(home: Path, search_path: str) -> Iterator[Path]:
    """What a version manager, Python or git looks for by way of the home."""
    yield from (home / name for name in (".gitconfig", ".config/git/config", ".local/lib"))
    for folder in search_path.split(os.pathsep):
        if Path(folder).is_relative_to(home):
            found = (each for each in programs.on_path(folder) if not isinstance(each, Listed))
            yield from (Path(os.path.normpath(each)) for each in found)
