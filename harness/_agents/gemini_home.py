"""The files that Gemini is started with: a home in place of the user's, and our policy."""

import fnmatch
import json
import re
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

import attrs

from .._util.aliases import Json
from .._values import protected
from .._values.errors import AgentUnavailable
from .._values.settings import Settings
from . import launch, stand_in
from .launch import text_of

WITH_TEXT = ("tmp", "history", "antigravity")
"""The folders that hold conversations."""

_SYSTEM_POLICIES = ("/etc/gemini-cli/policies", "/Library/Application Support/GeminiCli/policies")
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_VARIABLE = re.compile(
    r"""(?m)^[ \t]*(?:export )?(\w+)[ \t]*=[ \t]*("[^"\n]*"|'[^'\n]*'|[^#\n]*)"""
)
_LOGIN = re.compile(r"oauth|account|credential")
_HARMLESS = (
    *("write_todos", "update_topic", "activate_skill"),
    *("list_background_processes", "read_background_output"),
)


@attrs.frozen
class UserFolder:
    """The user's own `.gemini`."""

    path: Path
    own: Path | None = None  # A principal's store.

    @property
    def store(self) -> Path:
        """Where conversations are kept, in a folder for each workspace."""
        return self.own or self.path / "tmp"

    @property
    def skills(self) -> list[Path]:
        return [self.path / "skills", self.path.parent / ".agents/skills"]

    def config(self) -> Json:
        path = self.path / "settings.json"
        try:
            config = json.loads(_STRING_OR_COMMENT.sub(r"\1", text_of(path)).strip() or "{}")
        except ValueError as error:
            raise AgentUnavailable(f"{path} is not valid JSON: {error}") from None
        if not isinstance(config, dict):
            raise AgentUnavailable(f"{path} must hold a JSON object")
        return config

    def variables(self) -> dict[str, str]:
        """Those of the `.env` file that Gemini takes keys from."""
        text = text_of(self.path / ".env") or text_of(self.path.parent / ".env")
        return {name: value.strip().strip("\"'") for name, value in _VARIABLE.findall(text)}

    def logins(self) -> list[str]:
        return [name for name in self._names() if _LOGIN.search(name)]

    def lend(self, home: Path, *, with_login: bool) -> list[Path]:
        """Link into a home of ours all that we do not write ourselves. Returns what it leads to."""
        (ours := home / ".gemini").mkdir(parents=True)
        stand_in.keep_private(self.store)
        (ours / "tmp").symlink_to(self.store)
        left_out = {*WITH_TEXT, "projects.json", "settings.json", "GEMINI.md"}
        left_out |= set() if with_login else {".env", *self.logins()}
        names = [name for name in self._names() if name not in left_out]
        stand_in.link(self.path, ours, names)
        stand_in.link(self.path.parent, home, [".agents"])
        return [*(self.path / name for name in names), *self.skills]

    def instructions(self) -> str:
        return text_of(self.path / "GEMINI.md")

    def _names(self) -> list[str]:
        return [each.name for each in self.path.glob("*") if not each.name.endswith(".lock")]


def without_secrets(config: Json) -> tuple[Json, dict[str, str]]:
    """Config whose servers' secrets are named variables, which Gemini expands, and those."""
    variables: dict[str, str] = {}

    def named(value: object) -> object:
        if not isinstance(value, str) or re.search(r"\$[\w{]", value):
            return value
        variables[name := f"ACP_HARNESS_SECRET_{len(variables)}"] = value
        return f"${{{name}}}"

    servers = {
        name: {
            table: {key: named(value) for key, value in server[table].items()}
            for table in ("env", "headers", "oauth")
            if table in server
        }
        for name, server in config.get("mcpServers", {}).items()
    }
    return launch.merged(config, {"mcpServers": servers} if servers else {}), variables


def write_policy(settings: Settings, folder: Path) -> Path:
    """An admin policy, which outranks the user's, the project's and every mode."""
    for path in (path for system in _SYSTEM_POLICIES for path in Path(system).glob("*.toml")):
        raise AgentUnavailable(
            f"Gemini ignores our policy because of {path}: remove it, or set "
            "permissions='allow-all'"
        )
    if "," in str(folder):
        raise AgentUnavailable(f"Gemini cannot read a policy in {folder}: use a TMPDIR without ','")
    shell = {"toolName": "run_shell_command", "decision": "deny"}
    if launch.policy(settings).may_run_commands:
        # Under a rule with no pattern, what it deems safe, such as `cat`, runs unasked.
        shell |= {"decision": "ask_user", "argsPattern": "command"}
    outside = {"decision": "deny", "denyMessage": "Only the workspace may be searched."}
    rules: list[Json] = [
        {"toolName": "*", "decision": "ask_user"},
        {"toolName": _HARMLESS, "decision": "allow"},
        shell,
        {"toolName": "glob", "argsPattern": r'"pattern":"(/|[^"]*(\.\.|[{,]/))', **outside},
        # After an edit that does not fit, it would show the file to a model, all before asking.
        {
            "toolName": "replace",
            "argsPattern": r'"file_path":"[^"]*\.gemini/[^"]*tmp',
            "decision": "deny",
        },
        {"toolName": ("glob", "list_directory"), "argsPattern": r"\.gemini/+tmp", **outside},
    ]
    lines = []
    for priority, rule in enumerate(rules, 900):
        lines += ["[[rule]]", f"priority = {priority}"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in rule.items()]
    path = folder / "policy.toml"
    path.write_text("\n".join(lines))
    return path


def write_shell(programs: Path, path: str, secrets: Iterable[str]) -> None:
    """A `bash` for the front of `path`, so that no command shows these variables and stores them.

    Gemini's own redaction would also take a `DATABASE_URL`, and much else that work needs.
    """
    stand_in.write_program(
        programs / "bash",
        f'[ -z "$GEMINI_CLI_IN_SHELL" ] || unset {" ".join(secrets)}',
        f"PATH={shlex.quote(path)}",
        'exec bash "$@"',
    )


def write_searches(settings: Settings, user: UserFolder, programs: Path, path: str) -> None:
    """A `git` and a `grep` for the front of `path`, which put its search to `gemini_search.py`."""
    secrets = {
        "name": f"(?!{_any_of(protected.example_patterns)})({_any_of(protected.secret_patterns)})",
        "key_name": _any_of(protected.key_patterns),
    }
    plan = {
        "shown": [str(settings.workspace)],
        "hidden": [str(each.resolve()) for each in (user.path, *protected.ours(settings))],
        "secrets": secrets if launch.policy(settings).guards_paths else None,
    }
    (plan_file := programs / "search.json").write_text(json.dumps(plan))
    for name, options, then in [
        ("git", "grep --untracked -n -E --ignore-case", "exit"),
        ("grep", "-r -n -H -E -I -i", "exit 0"),  # After a failure, Gemini would read all itself.
    ]:
        real = shutil.which(name, path=path) or f"/usr/bin/{name}"
        filtered = stand_in.python_line("gemini_search.py", str(plan_file), real)
        stand_in.write_program(
            programs / name,
            f'case "$*" in "{options} "*) {filtered}; {then};; esac',
            f'exec {shlex.quote(real)} "$@"',
        )


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(map(fnmatch.translate, patterns))
