"""What the tests of content filters and marks share. The client is root, and another admin approves."""

import json
import os
import subprocess
from pathlib import Path

from harness import BASE_CONFIG, SANDBOXD

APPROVER = 54321
APPROVER_CONFIG = f"socket_group = {APPROVER}\nadmins = ['uid:{APPROVER}']\n"
# The token is made up. It is joined from parts so that a scanner of repositories does not report it.
SECRET = "a1B2c3" * 6
TOKEN = "ghp" + "_" + SECRET
REDACTED = "[REDACTED credential]"


def entry(name, settings="", mounts=()):
    """Returns the config of a server that runs `scripted_server.py`."""
    mounts = [f"{Path(__file__).with_name('scripted_server.py')}:/server.py", *map(str, mounts)]
    return f"[mcp.{name}]\ncommand = ['python3', '-IS', '/server.py']\nmounts = {mounts}\n{settings}\n"


def start(connect, daemon, server, **options):
    client = connect(daemon, "mcp", "run", server, **options)
    client.initialize()
    return client


def script(**keys):
    """Returns the parameters that tell the server what to send."""
    return {"_meta": {"script": keys}}


def text_result(text):
    return {"content": [{"type": "text", "text": text}]}


def returning(text, key=None):
    """Returns the parameters for a result with this text, under an idempotency key if there is one."""
    params = script(result=text_result(text))
    if key:
        params["_meta"]["sandboxd/idempotency-key"] = key
    return params


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}).replace('"$ID"', "$ID")


def call_count(client):
    return client.call("count")["structuredContent"]["calls"]


def last_received(client):
    return client.call("history")["structuredContent"]["last"]


def details(answer):
    """Returns what sandboxd has added to a tool's result, or to a JSON-RPC response with an error."""
    return answer["error"]["data"] if "error" in answer else answer.get("_meta", {})


def reason(answer):
    return details(answer).get("sandboxd/reason")


def decide(daemon, answer, decision="approve"):
    """Decides the approval that `answer` asks for, and returns the approval as the approver sees it."""
    assert reason(answer) == "APPROVAL_REQUIRED", answer
    approval_id = details(answer)["sandboxd/approval-id"]
    approval = json.loads(daemon.cli("approvals", "show", "--json", approval_id).stdout)
    # The approver may have no right to search the checkout, so it runs the binary through a descriptor.
    with open(SANDBOXD, "rb") as binary:
        command = [f"/proc/self/fd/{binary.fileno()}", "approvals", decision, approval_id]
        user = {"user": APPROVER, "group": APPROVER, "extra_groups": []}
        subprocess.run(command, env=daemon.env, pass_fds=[binary.fileno()], check=True, cwd="/", **user)
    return approval


def reload(daemon, config):
    (daemon.folder / "config.toml").write_text(BASE_CONFIG + config)
    daemon.cli("config", "reload")


def audit(daemon, *options):
    return [json.loads(record) for record in daemon.cli("audit", "--json", *options).stdout.splitlines()]


def state_contains(daemon, text):
    """Whether the daemon's database or its audit log has `text` in it."""
    state = daemon.folder / "state"
    files = [*state.glob("sandboxd.db*"), *state.glob("audit/*")]
    assert len(files) > 1, os.listdir(state)
    return any(text.encode() in file.read_bytes() for file in files)


class TypedSession:
    """A session that uses the RPCs `ListTools` and `CallTool`."""

    def __init__(self, daemon, server, **launch):
        # `tests/filters` uses this module without the SDK.
        import grpc

        from sandboxd.v1 import mcp_pb2, mcp_pb2_grpc

        self.messages = mcp_pb2
        self.channel = grpc.insecure_channel(
            f"unix:{daemon.address}", [("grpc.default_authority", "localhost")]
        )
        self.stub = mcp_pb2_grpc.McpServiceStub(self.channel)
        request = mcp_pb2.StartMcpSessionRequest(launch={"server": server, **launch})
        self.id = self.stub.StartMcpSession(request).session.id

    def tools(self):
        return self.stub.ListTools(self.messages.ListToolsRequest(session_id=self.id))

    def call(self, tool, arguments=None, **fields):
        fields |= {"session_id": self.id, "tool": tool, "arguments_json": json.dumps(arguments or {})}
        return self.stub.CallTool(self.messages.CallToolRequest(**fields))

    def close(self):
        self.stub.StopMcpSession(self.messages.StopMcpSessionRequest(session_id=self.id))
        self.channel.close()
