"""Runs a command as a user who is not root: `python -m tests.sandbox.unprivileged pytest ...`.

It is for root on Linux. A folder that is closed to others, and holds Python, Node or the project,
is replaced by one that holds only those, for this command alone.
"""

import os
import shutil
import sys
from pathlib import Path

from ..docs import ROOT

NOBODY = "65534"


def command(*argv):
    node = Path(shutil.which("node") or "/usr/bin/node").resolve().parent.parent
    needed = sorted(Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT, node))
    closed = {top for path in needed for top in path.parents if not top.stat().st_mode & 0o001}
    words = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    for folder in sorted(closed):
        words += ["--tmpfs", folder]
    for path in needed:
        if closed.intersection(path.parents):
            for folder in reversed(path.parents):
                words += ["--dir", folder]
            words += ["--ro-bind", path, path]
    words += ["setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups", "--inh-caps=-all"]
    words += ["env", "HOME=/nonexistent", "USER=nobody", "LOGNAME=nobody"]
    return [*map(str, words), *argv]


if __name__ == "__main__":
    os.execvp("bwrap", command(*sys.argv[1:]))
