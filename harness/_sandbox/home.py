"""What is known of the home folder, for an agent whose own folders are not."""

import os
from collections.abc import Iterator, Mapping

from .reach import Access, entries

CREDENTIAL_STORES = (
    *(".ssh", ".gnupg", ".password-store", ".pki", ".git", ".netrc", ".git-credentials"),
    *(".aws", ".azure", ".kube", ".docker", ".oci", ".terraform.d", ".pulumi", ".fly"),
    *(".mozilla", ".thunderbird", ".var", ".1password", ".putty", ".subversion/auth"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials"),
    *(".m2/settings.xml", ".m2/settings-security.xml", ".gradle/gradle.properties"),
    *(".huggingface", ".cache/huggingface/token", ".cache/huggingface/stored_tokens"),
    *(".config/gh", ".config/hub", ".config/glab-cli", ".config/git/credentials"),
    *(".config/gcloud", ".config/doctl", ".config/rclone", ".config/containers", ".config/helm"),
    *(".config/op", ".config/1Password", ".config/Bitwarden", ".config/Bitwarden CLI"),
    *(".config/sops", ".config/age", ".config/pypoetry/auth.toml", ".config/mozilla"),
    *(".config/google-chrome", ".config/chromium", ".config/BraveSoftware", ".config/Slack"),
    *(".config/microsoft-edge", ".local/share/keyrings", ".local/share/kwalletd"),
    *(".local/share/python_keyring", ".local/share/uv/credentials"),
)
RUNS_BY_ITSELF = (
    *(".local/bin", ".local/lib", ".config/autostart", ".config/systemd", ".config/git"),
    *(".config/fish", ".config/nvim", ".config/direnv", ".oh-my-zsh", ".vim", ".emacs.d"),
    *(".pyenv", ".nvm", ".cargo", ".rustup", ".volta", ".asdf", ".rbenv", ".sdkman"),
)
CERTIFICATES = (".pem", ".crt")
XDG = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_CACHE_HOME": ".cache",
}
# Programs that only start another, and where each keeps what it has fetched.
LAUNCHERS = {
    **dict.fromkeys(["npx", "npm"], (".npm",)),
    **dict.fromkeys(["uvx", "uv"], (".cache/uv", ".local/share/uv/tools")),
    **dict.fromkeys(["bunx", "bun"], (".bun/install/cache",)),
    **dict.fromkeys(["pnpx", "pnpm"], (".cache/pnpm", ".local/share/pnpm/store")),
    "pipx": (".cache/pipx", ".local/state/pipx"),
    "deno": (".cache/deno",),
    **dict.fromkeys(["python", "node", "java", "ruby", "sh", "bash", "env", "docker"], ()),
}


def path(home: str, env: Mapping[str, str], name: str) -> str:
    """A place in the home folder, or where one of the XDG variables has moved it."""
    for variable, usual in XDG.items():
        if f"{name}/".startswith(f"{usual}/") and os.path.isabs(env.get(variable, "")):
            return env[variable] + name.removeprefix(usual)
    return os.path.join(home, name)


def dot_folders(home: str) -> Iterator[str]:
    """With the files that go with one, as `.claude.json` does with `.claude`."""
    found = [entry for entry in entries(home) if entry.name.startswith(".")]
    folders = {entry.name for entry in found if os.path.isdir(entry)}
    for entry in found:
        if "." + entry.name.split(".")[1] in folders or entry.name in folders:
            yield entry.path


def likely_folders(home: str, env: Mapping[str, str], program: str) -> list[str]:
    """Where a program would keep its files by custom."""
    name = launcher_name(program).removesuffix("-acp")
    if name in LAUNCHERS or not name:
        return []
    return [path(home, env, f"{base}/{name}") for base in XDG.values()] + [f"{home}/.{name}"]


def launcher_name(program: str) -> str:
    name = os.path.basename(program).partition(".")[0]
    return "python" if name.startswith("python") else name


def linked_config(folder: str) -> Iterator[tuple[str, Access]]:
    """The links in an agent's folder to config that is kept elsewhere, such as with dotfiles.

    The agent can make links too, so one counts only if it looks like that.
    """
    for entry in entries(folder):
        if entry.is_symlink() and os.path.basename(os.path.realpath(entry)) == entry.name:
            is_config = entry.name.endswith((".json", ".jsonc", ".toml", ".yaml", ".md"))
            if entry.name in ("auth.json", ".credentials.json", "oauth_creds.json"):
                yield entry.path, Access.WRITE
            elif is_config or entry.name in ("agents", "commands", "prompts", "rules", "skills"):
                yield entry.path, Access.READ
