"""A program between codex-acp and Codex, for the choices that codex-acp has no setting for.

It becomes Codex, and leaves a child that passes Codex its input, with these changes:

- Every turn asks before every command, and runs those that are allowed under our profile.
- A session's MCP servers ask before every tool, even one that calls itself read-only.
- A refusal declines the one call, where codex-acp would cancel the turn.

Arguments: a JSON file of `argv`, `config` and `profile`, and then codex-acp's own for Codex.
"""

import json
import os
import sys
from typing import Any


def rewrite(message: dict[str, Any], profile: str) -> dict[str, Any]:
    if message.get("method") == "turn/start":
        message["params"].pop("sandboxPolicy", None)
        message["params"].update(
            approvalPolicy="untrusted", approvalsReviewer="user", permissions=profile
        )
    elif message.get("method") in ("thread/start", "thread/resume", "thread/fork"):
        for server in (message["params"].get("config") or {}).get("mcp_servers", {}).values():
            server["default_tools_approval_mode"] = "prompt"
    elif message.get("result") == {"decision": "cancel"}:
        message["result"] = {"decision": "decline"}
    return message


def relay(profile: str) -> None:
    reader, writer = os.pipe()
    if os.fork():
        os.dup2(reader, 0)
        return
    try:
        for descriptor in (reader, 1, 2):  # So that Codex's end is seen.
            os.close(descriptor)
        with open(writer, "wb") as codex:
            for line in filter(bytes.strip, sys.stdin.buffer):
                codex.write(json.dumps(rewrite(json.loads(line), profile)).encode() + b"\n")
                codex.flush()
    finally:
        os._exit(0)


def main(plan_file: str, *arguments: str) -> None:
    with open(plan_file, "rb") as file:
        plan = json.load(file)
    argv = [*plan["argv"], *arguments]
    if arguments[:1] == ("app-server",):
        argv += plan["config"]
        if plan["profile"]:
            relay(plan["profile"])
    del os.environ["CODEX_PATH"]
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
