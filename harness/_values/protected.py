"""The paths that an agent is kept from, even inside its workspace.

Secrets and what runs by itself open to a rule that names them. Our own files never do.
"""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._util import own_files
from .sandbox import Partition
from .settings import Settings

secret_patterns = (
    *(".env", ".env.*", ".env-*", ".env_*", "*.env"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
    *("*.ppk", "*.p12", "*.pfx", "*.p8"),
)
"""The names, in any folder, of files that hold secrets. A folder of such a name is none."""

example_patterns = tuple(
    pattern
    for word in ("example", "sample", "template", "dist", "tpl", "tmpl")
    for pattern in (f"*[._-]{word}", f"*[._-]{word}.*", f"{word}.*")
)
"""The exceptions to `secret_patterns`."""

key_patterns = ("*.pem", "*.key", "id_*", "*_key", "*_rsa", "*_ed25519", "*service*account*.json")
"""The names that a private key shares with certificates and such, so that the text decides."""

self_running_patterns = (
    *(".git", ".gitconfig", ".githooks", ".husky", ".pre-commit-config.y*ml"),
    *("lefthook*.y*ml", ".lefthook*", "lefthook*.toml", "lefthook*.json"),
    *(".envrc", ".direnv", ".mise.toml", "mise.toml", "mise.local.toml", ".mise.local.toml"),
    *(".claude", ".claude.json", ".codex", ".gemini", ".goose", ".agents", ".mcp.json"),
    *(".opencode", "opencode.json", "opencode.jsonc", ".qwen", ".kilo", ".kilocode", ".kiro"),
    *(".cursor", ".windsurf", ".continue", ".roo", ".cline", ".vibe", ".aider.conf.yml"),
    *(".vscode", "*.code-workspace", ".idea", ".zed", ".devcontainer", ".devcontainer.json"),
    *(".exrc", ".nvim.lua", ".nvimrc", ".vimrc", ".dir-locals.el"),
    *(".profile", ".bashrc", ".bash_profile", ".bash_login", ".zshrc", ".zshenv", ".zprofile"),
)
"""The names, in any folder, of files and folders whose content some program runs unasked."""

_IN_HOME = (".config", ".ssh", ".local/bin", "Library/LaunchAgents")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)+[\w+/:-]{9}")
_HEAD_BYTES = 64 * 1024
_CONFIG_BYTES = 1024 * 1024
_MOST_CONFIGS = 64
_SETTING = re.compile(r'(?im)(?:^|\])[ \t]*([\w-]+)[ \t]*=[ \t]*((?:"[^"\n]*"|[^"#;\n])*)')


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)), re.IGNORECASE)  # As macOS does.


_SECRET, _EXAMPLE, _KEY, _SELF_RUNNING = map(
    _any_of, (secret_patterns, example_patterns, key_patterns, self_running_patterns)
)


def has_secret_name(name: str) -> bool:
    return bool(_SECRET.match(name) and not _EXAMPLE.match(name))


def has_key_name(name: str) -> bool:
    return bool(_KEY.match(name))


def has_self_running_name(name: str) -> bool:
    return bool(_SELF_RUNNING.match(name))


def is_secret(path: str) -> bool:
    """Whether this is a `.env` file or a private key. Only a likely name gets it opened."""
    name = os.path.basename(path)
    if has_secret_name(name):
        return not os.path.isdir(path)
    return has_key_name(name) and bool(_PRIVATE_KEY.search(_head(path, _HEAD_BYTES)))


def starts_as_a_key(path: str) -> bool:
    """Whether this is a private key, whatever it is called."""
    return bool(_PRIVATE_KEY.match(_head(path, 256).removeprefix(b"\xef\xbb\xbf").lstrip()))


def self_running(settings: Settings) -> tuple[Path, ...]:
    """The real paths, there or not, of what runs by itself at the top of the workspace.

    That includes git's hooks and config wherever they are kept. Deeper in the workspace, the same
    goes for whatever `has_self_running_name`.
    """
    workspace = settings.workspace
    names = [name for name in self_running_patterns if "*" not in name]
    names += filter(has_self_running_name, os.listdir(workspace))
    paths = [workspace / name for name in names]
    paths += [home(settings) / name for name in _IN_HOME]
    paths += run_by_git(settings, workspace)
    return tuple(dict.fromkeys(Path(os.path.realpath(path)) for path in paths))


def ours(settings: Settings) -> tuple[Path, ...]:
    """The real paths, there or not, of this library's config, state and tokens."""
    paths = [own_files.config_folder(), own_files.state_folder(), *own_files.loaded()]
    paths += filter(None, [settings.state_dir, own_files.temporary_stores()])
    return tuple(dict.fromkeys(Path(os.path.realpath(path)) for path in paths))


def home(settings: Settings) -> Path:
    """The user's, even where a principal has another in its place."""
    if isinstance(settings.sandbox, Partition) and settings.sandbox.home:
        return settings.sandbox.home
    return Path(settings.env.get("HOME") or os.path.expanduser("~"))


def repository(folder: Path) -> tuple[Path, list[Path]] | None:
    """The top of the work tree that holds a folder, and its git folders: two in a linked one."""
    for top in (folder, *folder.parents):
        git = top / ".git"
        if pointer := _text(git).partition("gitdir:")[2].strip():
            git = top / pointer
        if os.path.isdir(git):
            common = git / _text(git / "commondir").strip()
            return top, [Path(os.path.realpath(each)) for each in dict.fromkeys([git, common])]
    return None


def run_by_git(settings: Settings, folder: Path) -> Iterator[Path]:
    """The config files that git reads in a folder, and the hooks that they lead to."""
    if not (found := repository(folder)):
        return
    top, gits = found
    yield from gits
    homes = {home(settings), Path.home()}
    configs = [git / name for git in gits for name in ("config", "config.worktree")]
    configs += [each / name for each in homes for name in (".gitconfig", ".config/git/config")]
    configs.append(Path("/etc/gitconfig"))
    for env in (os.environ, settings.env):
        configs += [Path(env[n]) for n in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM") if n in env]
        configs += [Path(base, "git/config") for base in [env.get("XDG_CONFIG_HOME")] if base]
    hooks = [git / "hooks" for git in gits]
    for config in configs:  # It grows by what each includes, on whatever condition.
        yield config
        for key, text in _SETTING.findall(_text(config)):
            value = text.strip().replace('"', "")
            places = [each / value[2:] for each in homes] if value[:2] == "~/" else [Path(value)]
            if key.lower() == "hookspath" and value:
                hooks += [top / place for place in places]
            elif key.lower() == "fsmonitor" and value:
                yield from (top / place for place in places if "/" in value)
            elif key.lower() == "path" and value and len(configs) < _MOST_CONFIGS:
                configs += [config.parent / place for place in places]
    for each in hooks:
        # A hook is often a link to a script that is kept with the project.
        if os.path.realpath(each) == str(top):
            yield from (each / name for name in _HOOKS)
        else:
            yield each
            yield from filter(os.path.islink, (each / name for name in _HOOKS))


_HOOKS = (
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit"),
    *("prepare-commit-msg", "commit-msg", "post-commit", "pre-rebase", "post-checkout"),
    *("post-merge", "pre-push", "post-rewrite", "pre-auto-gc", "post-index-change"),
    *("reference-transaction", "fsmonitor-watchman", "sendemail-validate"),
)


def _text(path: Path) -> str:
    return os.fsdecode(_head(str(path), _CONFIG_BYTES).removeprefix(b"\xef\xbb\xbf"))


def _head(path: str, size: int) -> bytes:
    if not os.path.isfile(path):  # A pipe might never end.
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""
