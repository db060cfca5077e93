"""A small MCP server and client that hide nothing of the wire. As a program, it serves a few tools.

    kit.py [handshake | stateless | deaf | brittle]

`deaf` ignores the discovery probe, and `brittle` exits on it.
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
# Whatever hangs stops by itself after this long.
BOUND_SECONDS = 60 * SLOWDOWN
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
ANY = {"type": "object"}


def encode(**message):
    return json.dumps({"jsonrpc": "2.0", **message})


def text(content):
    return {"content": [{"type": "text", "text": content}]}


class Server:
    """A handler takes the request and returns its result, or None if it answers by itself or never."""

    def __init__(self, era="handshake"):
        self.era = era
        self.seen = []
        self.answers = queue.Queue()
        self.tools = {}
        self.turn = threading.Lock()
        self.handlers = {
            "initialize": self.initialize,
            "server/discover": self.discover,
            "tools/list": lambda _: {"tools": self.definitions()},
            "tools/call": self.call,
            "subscriptions/listen": lambda _: None,
        }
        self.add("seen", lambda _: json.dumps(self.seen))

    def add(self, name, function, schema=ANY, description=""):
        self.tools[name] = ({"name": name, "description": description, "inputSchema": schema}, function)

    def on(self, method):
        return lambda handler: self.handlers.__setitem__(method, handler)

    def definitions(self):
        return [definition for definition, _ in self.tools.values()]

    def write(self, line):
        with self.turn:
            print(line, flush=True)

    def refuse(self, request, code):
        self.write(encode(id=request["id"], error={"code": code, "message": "refused"}))

    def initialize(self, request):
        if self.era == "stateless":
            return self.refuse(request, -32601)
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "kit"}}

    def discover(self, request):
        if self.era == "stateless":
            return {"resultType": "complete", "supportedVersions": ["2026-07-28"], "capabilities": {}}
        if self.era == "brittle":
            os._exit(1)
        if self.era == "handshake":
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
        is_early = self.era != "stateless" and "notifications/initialized" not in self.seen
        lacks_version = self.era == "stateless" and VERSION_KEY not in params.get("_meta", {})
        if message["method"].startswith("tools/") and (is_early or lacks_version):
            return self.refuse(message, -32600)
        result = self.handlers.get(message["method"], lambda _: {"echo": message})(message)
        if result is not None:
            self.write(encode(id=message["id"], result=result))

    def serve(self):
        """As lenient as real servers are: a batch is taken apart, and a line may end in a carriage return."""
        for line in open(0, encoding="utf-8"):
            try:
                parsed = json.loads(line)
            except ValueError:
                continue
            for message in parsed if isinstance(parsed, list) else [parsed]:
                self.handle(message)


class Client:
    """It never reads the server's stderr unless asked, as some real clients do not."""

    def __init__(self, command, env=None):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(command, env={**os.environ, **(env or {})}, **pipes)
        self.lines = queue.Queue()
        self.count = 0
        threading.Thread(target=self.pump, daemon=True).start()

    def pump(self):
        for line in self.process.stdout:
            self.lines.put(line)
        self.lines.put(None)

    def write(self, line):
        self.process.stdin.write(line.encode() + b"\n")
        self.process.stdin.flush()

    def answer(self, number, patience=BOUND_SECONDS):
        """Takes "1" for 1, as the official clients do."""
        while line := self.lines.get(timeout=patience):
            if line.startswith(b'{"') and str((message := json.loads(line)).get("id")) == str(number):
                return message
        raise EOFError

    def ask(self, method, params=None, **options):
        self.count += 1
        self.write(encode(id=self.count, method=method, params=params or {}))
        return self.answer(self.count, **options)

    def open(self, **options):
        assert "result" in (answer := self.ask("initialize", **options)), answer
        self.write(encode(method="notifications/initialized"))
        return self

    def call(self, tool, **arguments):
        return outcome(self.ask("tools/call", {"name": tool, "arguments": arguments}))

    def names(self):
        answer = self.ask("tools/list")
        return (
            " ".join(tool["name"] for tool in answer["result"]["tools"])
            if "result" in answer
            else outcome(answer)
        )

    def has_called(self, tool):
        return "called" if f"tools/call {tool}" in json.loads(self.call("seen")) else "not called"


def outcome(answer):
    """sandboxd's reason, if it answered, and otherwise the tool's text."""
    body = answer.get("result") or answer["error"]
    reason = body.get("_meta", body.get("data", {})).get("sandboxd/reason")
    return reason or (body["content"][0]["text"] if "content" in body else str(body.get("code")))


def launch(command=None, **env):
    """For a payload: starts itself as the server, through sandboxd unless this is the control."""
    command = command or json.loads(os.environ["LISTED_COMMAND"])
    if "SANDBOXD" not in os.environ:
        return Client(command, env)
    flags = [f"--env={name}={value}" for name, value in env.items()]
    return Client([os.environ["SANDBOXD"], "mcp", "run", *flags, "--", *command])


def try_launch(change=lambda command: command, **env):
    client = launch(change(json.loads(os.environ["LISTED_COMMAND"])), **env)
    try:
        return client.open() and "started"
    except (EOFError, BrokenPipeError):
        return f"exit {client.process.wait()}"


def play(server, check):
    """A payload is both its server and, when the harness starts it, the client that checks on that."""
    if sys.argv[1:] == ["check"]:
        print(check(), flush=True)
        os._exit(0)
    server.serve()


def add_usual_tools(server):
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
        time.sleep(BOUND_SECONDS)
        return "woke"

    def freeze(_):
        with server.turn:
            print(encode(method="notifications/message", params={"data": "frozen"}), flush=True)
            time.sleep(BOUND_SECONDS)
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
    usual = Server(*sys.argv[1:])
    add_usual_tools(usual)
    usual.serve()
