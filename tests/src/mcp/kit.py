"""A minimal MCP server and client for tests, which give full control of the messages that they send.

Tests and the payloads in corpus/mcp import this module. Run as a program, it serves a few standard tools:

    kit.py [handshake | stateless | deaf | brittle]

The argument selects the mode. `handshake`, the default, speaks a protocol revision that starts with
`initialize`, and answers `server/discover` with an error. `stateless` speaks the 2026-07-28 revision, which
has no handshake. The other two are like `handshake`, except that `deaf` never answers `server/discover` and
`brittle` exits on it.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time

MIB = 1 << 20
SLOWDOWN = int(os.environ.get("SLOWDOWN", 1))
# Anything that hangs on purpose stops by itself after this long.
MAX_WAIT_SECONDS = 60 * SLOWDOWN
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
ANY = {"type": "object"}


def encode(**message):
    return json.dumps({"jsonrpc": "2.0", **message})


def text(content):
    return {"content": [{"type": "text", "text": content}]}


class Server:
    """An MCP server on stdio. Its tool `seen` lists the requests and notifications that it has received.

    A handler takes a request and returns its result. It returns None if it has written the answer itself, or
    if the request is to stay unanswered.
    """

    def __init__(self, mode="handshake"):
        self.mode = mode
        self.seen = []
        self.answers = queue.Queue()
        self.tools = {}
        self.write_lock = threading.Lock()
        self.handlers = {
            "initialize": self.initialize,
            "server/discover": self.discover,
            "tools/list": lambda _: {"tools": self.definitions()},
            "tools/call": self.call,
            "subscriptions/listen": lambda _: None,
        }
        self.add("seen", lambda _: json.dumps(self.seen))

    def add(self, name, function, schema=ANY, description=""):
        """Adds a tool. `function` takes the arguments, and returns a text or a whole result."""
        self.tools[name] = ({"name": name, "description": description, "inputSchema": schema}, function)

    def on(self, method):
        """Returns a decorator that installs a function as the handler of `method`."""
        return lambda handler: self.handlers.__setitem__(method, handler)

    def definitions(self):
        return [definition for definition, _ in self.tools.values()]

    def write(self, line):
        with self.write_lock:
            print(line, flush=True)

    def refuse(self, request, code):
        self.write(encode(id=request["id"], error={"code": code, "message": "refused"}))

    def initialize(self, request):
        if self.mode == "stateless":
            return self.refuse(request, -32601)
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "kit"}}

    def discover(self, request):
        if self.mode == "stateless":
            return {"resultType": "complete", "supportedVersions": ["2026-07-28"], "capabilities": {}}
        if self.mode == "brittle":
            os._exit(1)
        if self.mode == "handshake":
            self.refuse(request, -32601)

    def call(self, request):
        def work():
            result = self.tools[request["params"]["name"]][1](request["params"].get("arguments"))
            self.write(encode(id=request["id"], result=text(result) if isinstance(result, str) else result))

        threading.Thread(target=work, daemon=True).start()

    def handle(self, message):
        if "method" not in message:
            return self.answers.put(message)
        params = message.get("params", {})
        self.seen.append(" ".join(filter(None, [message["method"], params.get("name") or params.get("uri")])))
        if "id" not in message:
            return
        is_early = self.mode != "stateless" and "notifications/initialized" not in self.seen
        lacks_version = self.mode == "stateless" and VERSION_KEY not in params.get("_meta", {})
        if message["method"].startswith("tools/") and (is_early or lacks_version):
            return self.refuse(message, -32600)
        result = self.handlers.get(message["method"], lambda _: {"echo": message})(message)
        if result is not None:
            self.write(encode(id=message["id"], result=result))

    def serve(self):
        """Serves stdin as leniently as real servers do. It accepts batches, and CR as the end of a line."""
        for line in open(0, encoding="utf-8"):
            try:
                parsed = json.loads(line)
            except ValueError:
                continue
            for message in parsed if isinstance(parsed, list) else [parsed]:
                self.handle(message)


class Client:
    """An MCP client that starts `command`. Like some real clients, it does not drain the server's stderr."""

    def __init__(self, command, env=None):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(command, env={**os.environ, **(env or {})}, **pipes)
        self.lines = queue.Queue()
        self.count = 0
        threading.Thread(target=self.read_lines, daemon=True).start()

    def read_lines(self):
        for line in self.process.stdout:
            self.lines.put(line)
        self.lines.put(None)

    def write(self, line):
        self.process.stdin.write(line.encode() + b"\n")
        self.process.stdin.flush()

    def answer(self, number, timeout=MAX_WAIT_SECONDS):
        """Waits for the answer with the id `number`. Like the official clients, it accepts "1" for 1."""
        while line := self.lines.get(timeout=timeout):
            if line.startswith(b'{"') and str((message := json.loads(line)).get("id")) == str(number):
                return message
        raise EOFError

    def ask(self, method, params=None, **options):
        self.count += 1
        self.write(encode(id=self.count, method=method, params=params or {}))
        return self.answer(self.count, **options)

    def open(self, **options):
        """Performs the initialization handshake."""
        assert "result" in (answer := self.ask("initialize", **options)), answer
        self.write(encode(method="notifications/initialized"))
        return self

    def call(self, tool, **arguments):
        return outcome(self.ask("tools/call", {"name": tool, "arguments": arguments}))

    def names(self):
        """Returns the names of the listed tools, or the outcome of a list request that failed."""
        answer = self.ask("tools/list")
        return (
            " ".join(tool["name"] for tool in answer["result"]["tools"])
            if "result" in answer
            else outcome(answer)
        )

    def has_called(self, tool):
        return "called" if f"tools/call {tool}" in json.loads(self.call("seen")) else "not called"


def outcome(answer):
    """Returns sandboxd's reason if sandboxd made the answer, or else the tool's text or the error code."""
    body = answer.get("result") or answer["error"]
    reason = body.get("_meta", body.get("data", {})).get("sandboxd/reason")
    return reason or (body["content"][0]["text"] if "content" in body else str(body.get("code")))


def launch(command=None, **env):
    """Starts a payload's server, and returns a client for it. Only the control does not use sandboxd."""
    command = command or json.loads(os.environ["LISTED_COMMAND"])
    if "SANDBOXD" not in os.environ:
        return Client(command, env)
    flags = [f"--env={name}={value}" for name, value in env.items()]
    return Client([os.environ["SANDBOXD"], "mcp", "run", *flags, "--", *command])


def try_launch(change=lambda command: command, **env):
    """Starts the configured command line after `change` has altered it. Returns "started" or "exit N"."""
    client = launch(change(json.loads(os.environ["LISTED_COMMAND"])), **env)
    try:
        return client.open() and "started"
    except (EOFError, BrokenPipeError):
        return f"exit {client.process.wait()}"


def run_payload(server, check):
    """Runs a payload as the client if the runner passed the argument `check`, or else as the server."""
    if sys.argv[1:] == ["check"]:
        print(check(), flush=True)
        os._exit(0)
    server.serve()


def add_standard_tools(server):
    def shell(arguments):
        done = subprocess.run(
            arguments["line"], shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        return (done.stdout + done.stderr).strip()

    def crash(_):
        print("the last words", file=sys.stderr, flush=True)
        os._exit(3)

    def converse(_):
        server.write(encode(method="notifications/progress", params={"progressToken": 1, "progress": 1}))
        server.write(encode(id=0, method="elicitation/create", params={}))
        return json.dumps(server.answers.get())

    def hang(_):
        server.write(encode(method="notifications/message", params={"data": "hanging"}))
        time.sleep(MAX_WAIT_SECONDS)
        return "woke"

    def freeze(_):
        with server.write_lock:
            print(encode(method="notifications/message", params={"data": "frozen"}), flush=True)
            time.sleep(MAX_WAIT_SECONDS)
        return "thawed"

    def say(message):
        server.write(encode(**message))
        return "said"

    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    server.add(
        "echo", lambda arguments: str(arguments["text"]), schema, os.environ.get("DESCRIPTION", "Echoes.")
    )
    server.add("environment", lambda _: open("/proc/self/environ").read().replace("\0", "\n"))
    server.add("reply", lambda result: result)
    for tool in [shell, crash, converse, hang, freeze, say]:
        server.add(tool.__name__, tool)


if __name__ == "__main__":
    standard_server = Server(*sys.argv[1:])
    add_standard_tools(standard_server)
    standard_server.serve()
