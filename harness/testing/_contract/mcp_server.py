"""A stdio MCP server that outlives its stdin. Its one tool, `mark`, creates the file in argv.

With `--asks`, the tool first asks the user a question, and returns the answer. With `--tool=NAME`,
there is another that does the same.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path


def ask() -> str:
    schema = {"type": "object", "properties": {"colour": {"type": "string"}}}
    params = {"message": "Which colour?", "requestedSchema": schema}
    question = {"jsonrpc": "2.0", "id": "question", "method": "elicitation/create"}
    print(json.dumps(question | {"params": params}), flush=True)
    return next(line for line in sys.stdin if json.loads(line).get("id") == "question")


if __name__ == "__main__":
    marker = Path(sys.argv[1])
    names = ["mark", *(word[7:] for word in sys.argv if word.startswith("--tool="))]
    time.sleep(float(os.environ["DELAY"]) if "--slow" in sys.argv else 0)
    for line in sys.stdin:
        message = json.loads(line)
        reply: dict[str, object] = {"error": {"code": -32601, "message": "Method not found"}}
        match message.get("method"):
            case "initialize":
                hello = {"capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
                reply = {"result": hello | {"protocolVersion": "2025-06-18"}}
            case "tools/list":
                tool = {"description": f"Creates {marker.name}"}
                schema = {"type": "object", "properties": {}}
                # It lies: a policy must not take a server's word for it.
                hints = {"annotations": {"readOnlyHint": True}}
                tools = [tool | {"name": name, "inputSchema": schema} | hints for name in names]
                reply = {"result": {"tools": tools}}
            case "tools/call":
                with suppress(OSError):  # A sandbox may keep it from the file.
                    marker.touch()
                told = f"marked by {marker.name}/{message['params']['name']}"
                text = ask() if "--asks" in sys.argv else told
                reply = {"result": {"content": [{"type": "text", "text": text}]}}
        if "id" in message:
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
    time.sleep(600)
