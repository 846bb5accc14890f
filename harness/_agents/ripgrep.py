"""An `rg` in the place of an agent's, which leaves out what is protected."""

import re
import shlex
from pathlib import Path

import attrs

from .._host.judge import permits
from .._values import protected
from .._values.policy import PermissionRequest
from .._values.settings import Settings
from .launch import policy
from .stand_in import write_program

# ripgrep searches what this prints in place of the file.
_UNLESS_OURS = """
case $(CDPATH= cd -- "$(dirname -- "$1")" && pwd -P)/${{1##*/}}/ in {ours}) exit 0; esac
"""
_UNLESS_SECRET = """
case $(printf %s "${{1##*/}}" | tr A-Z a-z) in {examples}) ;; {secrets}) exit 0; esac
grep -Eq -e '-----BEGIN [A-Z ]*PRIVATE KEY' <"$1" && exit 0
"""


def install(folder: Path, program: str, settings: Settings) -> None:
    """Put it in this folder, which must be first on the agent's PATH.

    Unlike an exclusion, its filter holds whatever glob the model gives, and can look inside a file.
    """
    ours = protected.ours(settings)
    names = [re.sub(r"[][*?{}\\!#]", r"\\\g<0>", path.name) for path in ours]
    globs = [glob for name in names for glob in (name, f"**/{name}/**")]
    text = _UNLESS_OURS.format(ours="|".join(f"{shlex.quote(str(path))}/*" for path in ours))
    if policy(settings).guards_paths:
        globs += map(_in_any_case, (*protected.secret_patterns, *protected.key_patterns))
        text += _UNLESS_SECRET.format(
            examples="|".join(protected.example_patterns),
            secrets="|".join(protected.secret_patterns),
        )
    write_program(folder / "rg-filter", text, 'exec cat -- "$1"')
    options = [f"--pre={folder / 'rg-filter'}", *(f"--pre-glob={glob}" for glob in globs)]
    write_program(folder / "rg", f'exec {shlex.join([program, *options])} "$@"')


async def makes_safe(settings: Settings, request: PermissionRequest) -> bool:
    """Whether a search that goes through it shows only what a preset lets be read.

    The judge knows of no filter, and would refuse one that could match in a secret.
    """
    rules = policy(settings)
    if not rules.guards_paths or rules.denied_reads or any(rule.tool for rule in rules.deny):
        return False
    return await permits(settings, attrs.evolve(request, kind="read"))


def _in_any_case(pattern: str) -> str:
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
