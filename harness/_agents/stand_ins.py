"""Programs that go first on an agent's PATH, to do what it has no setting for."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from .._values import protected
from .._values.settings import Settings
from .launch import policy

# ripgrep searches what this prints in place of the file.
_UNLESS_OURS = """
case $(CDPATH= cd -- "$(dirname -- "$1")" && pwd -P)/${{1##*/}}/ in {ours}) exit 0; esac
"""
_UNLESS_SECRET = """
case $(printf %s "${{1##*/}}" | tr A-Z a-z) in {examples}) ;; {secrets}) exit 0; esac
grep -Eq -e '-----BEGIN [A-Z ]*PRIVATE KEY' <"$1" && exit 0
"""


def first_on_path(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    return {**env, "PATH": f"{folder / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}"}


def script(path: Path, text: str) -> str:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(os.fsencode(f"#!/bin/sh\n{text}"))
    path.chmod(0o700)
    return str(path)


def ripgrep(folder: Path, program: str, settings: Settings) -> None:
    """An `rg` that finds nothing in the files that may not be read.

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
    options = ["--pre", script(folder / "filter", text + 'exec cat -- "$1"')]
    options += [f"--pre-glob={glob}" for glob in globs]
    script(folder / "bin/rg", f'exec {shlex.join([program, *options])} "$@"')


def _in_any_case(pattern: str) -> str:
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
