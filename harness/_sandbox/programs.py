"""What programs need to read in order to run: the system, their installs, their interpreters."""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from os.path import basename, dirname, exists, isdir, isfile, join, realpath

from .reach import Listed, entries, parents, text_of, within

SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/sys"),
    *("/nix", "/gnu", "/snap", "/run/current-system", "/var/cache/fontconfig"),
    *("/etc/resolv.conf", "/run/systemd/resolve", "/run/nscd", "/var/lib/ca-certificates"),
    *("/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot", "/Library"),
    *("/Applications", "/private/var/db", "/private/var/select"),
)
SCRIPTS = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")

_WRAPPER_BYTES = 4096
_PARTS = ("bin", "lib", "lib64", "libexec", "pyvenv.cfg")
_PROJECT = (".git", "pyproject.toml", "setup.py")
# What a folder of programs in the home folder relies on, which its layout does not show.
_COMPANIONS = {
    ".cargo": (".rustup", ".cargo/registry", ".cargo/git", ".cargo/config.toml"),
    ".volta": (".volta/tools",),
    ".asdf": (".tool-versions",),
    "mise": ("../../.config/mise",),
}


def on_path(folder: str) -> Iterator[str]:
    """A folder of PATH, and the installs of the programs in it."""
    yield from _install(folder)
    if not _is_system(realpath(folder)) or folder == "/usr/local/bin":
        links = [e.path for e in entries(folder) if e.is_symlink() and "/" in os.readlink(e)]
        links = [link for link in links if isfile(link) and os.access(link, os.X_OK)]
        yield from links
        for target in {dirname(real): real for real in map(realpath, links)}.values():
            yield from _around(target)


def program(path: str, search_path: str | None) -> Iterator[str]:
    """A program or a script, its install, and its interpreter."""
    yield path
    real = realpath(path)
    for each in dict.fromkeys([path, real]):
        yield from _around(each)
    if real.endswith(SCRIPTS) and not _is_system(real):
        yield from _beside_script(real)
    if shebang := re.match(r"#![ \t]*(/\S+)[ \t]*(?:-\S+ +)*(\S*)", text_of(real, 256)):
        runner = shebang[1]
        if basename(runner) == "env":
            runner = shutil.which(shebang[2], path=search_path) or runner
        yield runner
        yield from _around(runner)
        yield from _around(realpath(runner))


def wrapped(script: str, home: str) -> list[str]:
    """The command on the last line of a short shell script, if it has one."""
    text = text_of(script, _WRAPPER_BYTES)
    if len(text) == _WRAPPER_BYTES or not re.match(r"#!.*\b(ba|da|z)?sh\b", text):
        return []
    line = text.replace("\\\n", " ").strip().rpartition("\n")[2].strip().removeprefix("exec ")
    try:
        words = shlex.split(line, comments=True)
    except ValueError:
        return []
    return [re.sub(r"^(~|\$HOME|\$\{HOME\})(?=/)", lambda _: home, word) for word in words]


def virtual_environment(prefix: str) -> Iterator[str]:
    """For one that nobody named: only its interpreter, since the agent may have written it."""
    if exists(join(prefix, "pyvenv.cfg")):
        yield from _base_python(prefix)


def _around(file: str) -> Iterator[str]:
    if _is_system(file):
        return
    folder = dirname(file)
    if "/node_modules/" in file:
        yield file.partition("/node_modules/")[0] + "/node_modules"
    elif basename(folder) in ("bin", "sbin", "shims"):
        yield from _install(folder)


def _install(folder: str) -> Iterator[str]:
    yield folder
    prefix = dirname(folder)
    if _is_system(realpath(folder)):
        return
    if basename(prefix) == "node_modules":
        yield prefix
    if basename(folder) not in ("bin", "sbin", "shims", "condabin"):
        return
    yield from (join(dirname(prefix), each) for each in _COMPANIONS.get(basename(prefix), ()))
    names = {entry.name for entry in entries(prefix)}
    is_manager = names & {"shims", "conda-meta"}
    is_install = names & {"lib", "libexec"} and not names.intersection(_PROJECT)
    # A project may have its own `bin`, or be its own virtual environment. Dot-folders hold data.
    if is_manager or (is_install and "pyvenv.cfg" not in names and basename(prefix)[:1] != "."):
        yield prefix
    yield from (join(prefix, part) for part in _PARTS if part in names)
    if "pyvenv.cfg" in names:
        yield from _base_python(prefix)
    if "lib" in names:
        yield from _editable_installs(prefix)


def _base_python(prefix: str) -> Iterator[str]:
    if home := re.search(r"(?m)^home *= *(/.*?)\s*$", text_of(join(prefix, "pyvenv.cfg"))):
        for base in dict.fromkeys([dirname(home[1]), dirname(realpath(home[1]))]):
            if _is_system(base) or glob.glob(glob.escape(base) + "/lib*/*py*/os.py"):
                yield from (join(base, part) for part in (*_PARTS, "include", "ssl"))


def _editable_installs(prefix: str) -> Iterator[str]:
    for packages in glob.glob(glob.escape(prefix) + "/lib/python*/site-packages"):
        for entry in entries(packages):
            if entry.name.endswith(".pth"):
                for line in text_of(entry).splitlines():
                    if line.startswith("/"):
                        yield from importable(line.rstrip())
            elif entry.name.startswith("__editable__") and entry.name.endswith("_finder.py"):
                mapping = re.search(r"(?m)^MAPPING.*", text_of(entry))
                for path in re.findall(r"'(/[^']*)'", mapping[0] if mapping else ""):
                    yield path if exists(f"{path}/__init__.py") else f"{path}.py"


def importable(folder: str) -> Iterator[str]:
    """What Python could import from a folder, without the rest of the project that it may be."""
    in_project = any(exists(join(dirname(folder), name)) for name in _PROJECT)
    if basename(folder) == "site-packages" or (basename(folder) == "src" and in_project):
        yield folder
    for entry in entries(folder) if basename(folder) != "site-packages" else ():
        if entry.name.endswith(".py") or exists(join(entry.path, "__init__.py")):
            yield from (Listed(folder), entry.path)


def _beside_script(script: str) -> Iterator[str]:
    folder = dirname(script)
    if script.endswith(".py"):
        while exists(join(folder, "__init__.py")) and folder != "/":
            yield folder
            folder = dirname(folder)
        if folder == dirname(script):
            yield from importable(folder)
        return
    yield from (entry.path for entry in entries(folder) if entry.name.endswith(SCRIPTS))
    above = list(parents(script))
    yield from filter(isdir, (join(each, "node_modules") for each in above))
    if package := next((each for each in above if exists(join(each, "package.json"))), None):
        yield join(package, "package.json")
        yield join(package, script.removeprefix(package).split("/")[1])  # Such as `dist`.


def _is_system(path: str) -> bool:
    return any(within(path, folder) for folder in ("/usr", "/bin", "/sbin", "/nix"))
