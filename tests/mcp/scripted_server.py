"""An MCP server that sends whatever a request tells it to, for the tests and measurements of content filters.

A request's `_meta.script` can have these keys. Argument filters skip `_meta`, so they never see the script.

| Key | Effect |
|---|---|
| `stderr` | The text is written to stderr. |
| `lines` | These lines are written to stdout first, with the request's id in place of `$ID`. |
| `wait_for` | The server then waits until this file exists. |
| `exit` | The server exits without an answer. |
| `result`, `error` | This is the answer. If it is null, there is none. |

The typed RPC has no `_meta`, so the arguments can have a `script` too. Without a `result` or an `error`, the
tool `count` says how many other calls came before, and `history` returns the last message.
"""

import json
import os
import sys
import time

TOOLS = ["run", "other", "read", "browse", "send", "count", "history"]
DESCRIPTION = os.environ.get("DESCRIPTION", "")
OUTPUT_SCHEMA = os.environ.get("OUTPUT_SCHEMA")
calls, last = 0, None


def default_result(request):
    if request["method"] == "initialize":
        info = {"name": "scripted", "version": "1"}
        version = request["params"]["protocolVersion"]
        capabilities = {"tools": {}}
        return dict(
            protocolVersion=version, capabilities=capabilities, serverInfo=info, instructions=DESCRIPTION
        )
    if request["method"] == "tools/list":
        schema = {"type": "object", "properties": {"choice": {"enum": [DESCRIPTION]}}}
        tool = {"description": DESCRIPTION, "inputSchema": schema}
        if OUTPUT_SCHEMA:
            tool["outputSchema"] = json.loads(OUTPUT_SCHEMA)
        return {"tools": [{"name": name, **tool} for name in TOOLS]}
    state = {"count": {"calls": calls}, "history": {"last": last}}.get(request["params"].get("name"), {})
    return {"content": [{"type": "text", "text": "ok"}], "structuredContent": state}


def answer(request):
    params = request.setdefault("params", {})
    script = params.get("_meta", {}).get("script") or params.get("arguments", {}).get("script", {})
    if request["method"] == "server/discover":
        script = {"error": {"code": -32601, "message": "no such method"}}
    os.write(2, script.get("stderr", "").encode())
    for line in script.get("lines", []):
        print(line.replace("$ID", json.dumps(request["id"])), flush=True)
    deadline = time.monotonic() + 300
    while not os.path.exists(script.get("wait_for", "/")) and time.monotonic() < deadline:
        time.sleep(0.02)
    if script.get("exit"):
        sys.exit(1)
    body = {key: script[key] for key in ("result", "error") if key in script}
    if None not in body.values():
        body = body or {"result": default_result(request)}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)


for received in sys.stdin:
    message = json.loads(received)
    if "id" in message and "method" in message:
        answer(message)
    if "id" in message and message.get("params", {}).get("name") not in ("count", "history"):
        calls += message.get("method") == "tools/call"
        last = message
