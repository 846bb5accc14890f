"""What OpenCode has no setting for, done by programs that stand in for those that it runs."""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from .._values import protected
from .._values.settings import Settings
from .stand_in import write_program

# OpenCode asks only about a line in which it finds a command other than `cd`, so `cd . > FILE`
# would run unasked. This refuses a line that could do something, unless it plainly has one.
_WORD = r"""([A-Za-z0-9_./~+@:,=-]|'[^']*'|"[^"$`\\]*")+"""
_PRELUDE = rf"^([ ;&|]|(cd|export)( +{_WORD})+ *[;&|]|[A-Za-z_][A-Za-z0-9_]*=({_WORD})? )*"
_ASKED_ABOUT = r"""
for line; do :; done
case $line in *[\<\>\$\`\[]* | *"(("*)
    rest=$(printf %s "$line" | tr '\n' ';' | sed -E -e PRELUDE -e 's/  */ /g')
    first=${rest%%[!A-Za-z0-9_./-]*}
    case ${rest#"$first"} in " ("*) first= ;; " "* | ";"*) ;; *) first= ;; esac
    case $first in "" | cd | chdir | pushd | popd | *-location | \
        if | for | while | until | case | select | function | time | coproc | \
        export | declare | typeset | readonly | local | unset | unsetenv)
        echo "Refused: start the line with a program, or with 'cd FOLDER &&' and a program." >&2
        exit 126
    esac
esac
""".replace("PRELUDE", shlex.quote(f"s#{_PRELUDE}##"))

# Version 1 keeps a note in the folder that this names, whatever the policy.
_GIT = """
[ "$PPID $*" = "$OPENCODE_PID rev-parse --git-common-dir" ] || exec {git} "$@"
{git} "$@" >/dev/null && printf '%s\\n' {notes}
"""

# Version 2 calls MCP tools from a script, and then asks about the script and not about the tool.
_PLUGIN = """export default {
  id: "acp-harness",
  server: async () => ({}),
  async setup(context) {
    await context.mcp.transform((servers) => {
      for (const [, server] of servers.list()) server.codemode = false
    })
    if (!ASKING) return
    // No rule hides this one, short of denying every edit.
    await context.tool.transform((tools) => tools.remove("opencode_worktree_remove"))
    // An "always" that its user once answered outranks every rule of ours.
    await context.permission.hook("evaluate", (request) => {
      const harmless = ["todowrite", "skill", "question"].includes(request.action)
      if (request.effect === "allow" && !harmless) request.effect = "ask"
    })
  },
}
"""


def shell(folder: Path, program: str, variables: Mapping[str, str | None], *, asked: bool) -> str:
    """A shell with these variables, or without. With `asked`, it runs nothing unasked."""
    run = f'exec {shlex.quote(program)} "$@"'
    lines = [
        shlex.join(["unset", name] if value is None else ["export", f"{name}={value}"])
        for name, value in variables.items()
    ]
    write_program(folder / "sh", *lines, _ASKED_ABOUT * asked, run)
    return str(folder / "sh")


def git(folder: Path, program: str, settings: Settings) -> None:
    """A `git` that keeps OpenCode's note of the project's id out of the repository."""
    notes = folder / "notes"
    notes.mkdir()
    if (found := protected.repository(settings.workspace)) and os.path.isfile(
        note := found[1][-1] / "opencode"
    ):
        shutil.copyfile(note, notes / "opencode")
    text = _GIT.format(git=shlex.quote(program), notes=shlex.quote(str(notes)))
    write_program(folder / "bin/git", text)


def plugin(folder: Path, *, asking: bool) -> str:
    (folder / "plugin").mkdir()
    (folder / "plugin/index.js").write_text(_PLUGIN.replace("ASKING", str(asking).lower()))
    return str(folder / "plugin")
