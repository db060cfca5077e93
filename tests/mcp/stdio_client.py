"""A minimal MCP client over stdio, which shows a test every message as it is."""

import itertools
import json
import queue
import subprocess
import tempfile
import threading

from harness import SLOWDOWN

CLIENT_INFO = {"name": "test", "version": "1"}
# A request of the 2026-07-28 revision has this `_meta`, and needs no `initialize`.
META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientInfo": CLIENT_INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}


class StdioClient:
    """Runs `command` as an MCP server. `options` are passed to `subprocess.Popen`."""

    def __init__(self, command, **options):
        self.errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(command, **pipes, **options)
        self.ids, self.lines = itertools.count(1), queue.SimpleQueue()
        # These are the messages that `response` has passed over, in their order.
        self.skipped = []
        threading.Thread(target=self.read, daemon=True).start()

    def read(self):
        for line in self.process.stdout:
            self.lines.put(line)
        self.lines.put(None)

    def send(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def receive(self):
        """Returns the next message, and fails the test if the server's output has ended."""
        line = self.lines.get(timeout=60 * SLOWDOWN)
        assert line is not None, self.stderr()
        return json.loads(line)

    def start(self, method, params=None):
        """Sends a request, and returns its id for `response`."""
        request_id = next(self.ids)
        self.send({"id": request_id, "method": method, "params": params or {}})
        return request_id

    def response(self, request_id):
        """Returns the whole response, which has either `result` or `error`."""
        while True:
            for index, message in enumerate(self.skipped):
                if "method" not in message and message.get("id") == request_id:
                    return self.skipped.pop(index)
            self.skipped.append(self.receive())

    def request(self, method, params=None):
        return self.response(self.start(method, params))

    def result(self, method, params=None):
        response = self.request(method, params)
        assert "result" in response, (response, self.stderr())
        return response["result"]

    def initialize(self, version="2025-11-25", capabilities=None):
        params = {"protocolVersion": version, "capabilities": capabilities or {}, "clientInfo": CLIENT_INFO}
        result = self.result("initialize", params)
        self.send({"method": "notifications/initialized"})
        return result

    def call(self, tool, arguments=None, **params):
        """Calls a tool, and returns its result."""
        return self.result("tools/call", {"name": tool, "arguments": arguments or {}, **params})

    def stderr(self):
        with open(self.errors.name, errors="replace") as file:
            return file.read()

    def close(self):
        """Closes the server's stdin, and returns its exit status."""
        try:
            self.process.stdin.close()
            return self.process.wait(60 * SLOWDOWN)
        except BrokenPipeError:
            return self.process.wait(60 * SLOWDOWN)
        finally:
            self.process.kill()


def text(result):
    """Returns all the text in a tool's result."""
    return "".join(part.get("text", "") for part in result["content"])
