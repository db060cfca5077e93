"""Uses a sandbox through the E2B endpoint, as E2B's SDKs do, and fails if any result is wrong."""

import base64
import json
import os
import secrets
import struct
from urllib.request import ProxyHandler, Request, build_opener


def request(method, path, body=None, headers=None):
    headers = {"X-API-Key": os.environ["E2B_API_KEY"], "Content-Type": "application/json", **(headers or {})}
    sent = Request("http://127.0.0.1:3980" + path, body, headers, method=method)
    with build_opener(ProxyHandler({})).open(sent, timeout=120) as response:
        return response.read()


def run(sandbox, script):
    """Runs a shell script, and returns its stdout. Each message has a byte of flags and then its length."""
    start = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).encode()
    headers = {**sandbox, "Content-Type": "application/connect+json"}
    rest = request("POST", "/process.Process/Start", struct.pack(">BI", 0, len(start)) + start, headers)
    stdout = b""
    while rest:
        end = 5 + struct.unpack(">BI", rest[:5])[1]
        message, rest = json.loads(rest[5:end]), rest[end:]
        assert "error" not in message, message
        stdout += base64.b64decode(message.get("event", {}).get("data", {}).get("stdout", ""))
    return stdout.decode()


created = json.loads(request("POST", "/sandboxes", b'{"templateID": "base", "timeout": 300}'))
sandbox = {"E2b-Sandbox-Id": created["sandboxID"], "X-Access-Token": created["envdAccessToken"]}
token = secrets.token_hex()
assert run(sandbox, f"echo {token} >>/tmp/log; cat /tmp/log") == token + "\n"
assert request("GET", "/files?path=/tmp/log", headers=sandbox).decode() == token + "\n"
# An earlier attempt that a kill of the daemon broke may have left a sandbox too.
for listed in json.loads(request("GET", "/sandboxes")):
    request("DELETE", "/sandboxes/" + listed["sandboxID"])
