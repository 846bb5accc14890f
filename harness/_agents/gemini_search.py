"""A program in the place of the `git grep` and `grep` that Gemini's search runs.

Gemini does not say where a search will look, so this drops the matches that may not be shown.

Arguments: a JSON file of `shown` and `hidden` paths and of `secrets`, and then the command.
"""

import json
import os
import re
import subprocess
import sys
from typing import Any

_HEAD_BYTES = 64 * 1024


def may_show(path: str, plan: dict[str, Any]) -> bool:
    def is_in(folders: list[str]) -> bool:
        return any(f"{path}/".startswith(folder.rstrip("/") + "/") for folder in folders)

    if not is_in(plan["shown"]) or is_in(plan["hidden"]):
        return False
    if not (secrets := plan["secrets"]):
        return True
    name = os.path.basename(path)
    if re.match(secrets["name"], name, re.IGNORECASE):
        return False
    if not re.match(secrets["key_name"], name, re.IGNORECASE):
        return True
    with open(path, "rb") as file:
        return not re.search(rb"-----BEGIN [A-Z ]*PRIVATE KEY", file.read(_HEAD_BYTES))


def main(plan_file: str, *argv: str) -> int:
    with open(plan_file, "rb") as file:
        plan = json.load(file)
    # Gemini gives the pattern bare, so that one such as `-Osh` would be an option.
    pattern = argv.index("--ignore-case") + 1 if argv[1] == "grep" else len(argv) - 2
    argv = (*argv[:pattern], "--null", "-I", "-e", *argv[pattern:])
    verdicts: dict[bytes, bool] = {}
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as search:
        assert search.stdout
        start = b""
        for line in search.stdout:
            if b"\0" not in line:  # A file's name may have a line break.
                start += line
                continue
            name, _, match = (start + line).partition(b"\0")
            start = b""
            if name not in verdicts:
                verdicts[name] = may_show(os.path.realpath(os.fsdecode(name)), plan)
            if verdicts[name]:
                sys.stdout.buffer.write(name + b":" + match.replace(b"\0", b":", 1))
    return search.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
