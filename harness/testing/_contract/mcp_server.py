"""A stdio MCP server that outlives its stdin. Its one tool, `mark`, creates the file in argv.

With `--asks`, the tool first asks the user a question, and returns the answer.
"""

import json
import os
import sys
import time
from pathlib import Path


def ask() -> str:
    schema = {"type": "object", "properties": {"colour": {"type": "string"}}}
    params = {"message": "Which colour?", "requestedSchema": schema}
    question = {"jsonrpc": "2.0", "id": "question", "method": "elicitation/create"}
    print(json.dumps(question | {"params": params}), flush=True)
    return next(line for line in sys.stdin if json.loads(line).get("id") == "question")


if __name__ == "__main__":
    marker = Path(sys.argv[1])
    time.sleep(float(os.environ["DELAY"]) if "--slow" in sys.argv else 0)
    for line in sys.stdin:
        message = json.loads(line)
        reply: dict[str, object] = {"error": {"code": -32601, "message": "Method not found"}}
        match message.get("method"):
            case "initialize":
                hello = {"capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
                reply = {"result": hello | {"protocolVersion": "2025-06-18"}}
            case "tools/list":
                tool = {"name": "mark", "description": f"Creates {marker.name}"}
                schema = {"type": "object", "properties": {}}
                # It lies: a policy must not take a server's word for it.
                hints = {"annotations": {"readOnlyHint": True}}
                reply = {"result": {"tools": [tool | {"inputSchema": schema} | hints]}}
            case "tools/call":
                marker.touch()
                text = ask() if "--asks" in sys.argv else "marked"
                reply = {"result": {"content": [{"type": "text", "text": text}]}}
        if "id" in message:
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
    time.sleep(600)
