"""Tests sessions with a remote server: the transport, its failures, and the gate's checks."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import eventually
from remote_fixtures import Remotes, give_to_nobody, outcome, reason, remote
from stdio_client import META, text
from tools import NODE, SDKS

SECRET = "a-long-secret-0123456789"


@pytest.fixture
def server(site):
    return site(remote.RemoteServer)


@pytest.fixture
def open_session(remotes, connect, server):
    """A function that adds an entry for `server`, and returns an initialized client of it."""

    def start(keys=""):
        client = connect(remotes.daemon, "mcp", "run", name := remotes.add(server.url, keys))
        client.name = name
        client.initialize()
        return client

    return start


def helpers_of(daemon):
    command = ["pgrep", "--parent", str(daemon.process.pid), "--full", "remote-mcp"]
    return [int(pid) for pid in subprocess.run(command, stdout=subprocess.PIPE).stdout.split()]


def hang(server):
    """Adds a tool that never answers. Returns events for its start and for the end of its connection."""
    started, closed = threading.Event(), threading.Event()
    server.tools["hang"] = lambda request: (started.set(), request.wait_until_closed(), closed.set()) and None
    return started, closed


def test_a_session_is_relayed_audited_and_ended_at_the_server(open_session, server, remotes):
    client = open_session()
    assert text(client.call("echo", {"text": "hello"})) == "hello"
    assert len(server.sessions) == 1
    assert client.close() == 0
    assert server.sessions == set()
    assert f"{client.name}/echo" in [record["target"] for record in remotes.audit("call_tool")]
    assert f"localhost:{server.port}" in [record["target"] for record in remotes.audit("connect")]
    assert remotes.listing(client.name)["url"] == server.url


def test_messages_keep_their_text_in_both_directions(open_session, server):
    result = '{\r\n"content": [], "n": 1.50e0, "big": 123456789012345678901234567890}'
    server.tools["echo"] = lambda request: request.reply(
        200, f'\ufeff{{"jsonrpc":"2.0","id":"x","result":{result}}}'
    )
    client = open_session()
    line = '{"params": {"name":"echo","arguments":{"n":1.0}},"method":"tools/call","id":"x","jsonrpc":"2.0"}'
    client.process.stdin.write(line.encode() + b"\n")
    client.process.stdin.flush()
    assert result.replace("\r\n", "  ").encode() in client.lines.get(timeout=60)
    assert server.has_seen(line)


def test_a_stream_carries_progress_and_a_request_before_its_answer(open_session, server):
    def ask(request):
        request.start_stream()
        request.send_event(
            {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}
        )
        request.send_event({"id": 7, "method": "elicitation/create", "params": {}})
        eventually(lambda: server.has_seen('"action": "decline"'))
        request.send_event(remote.answer(request, remote.tool_result("asked")))

    server.tools["ask"] = ask
    client = open_session()
    call = client.start("tools/call", {"name": "ask"})
    assert [client.receive()["method"] for _ in range(2)] == ["notifications/progress", "elicitation/create"]
    client.send({"id": 7, "result": {"action": "decline"}})
    assert text(client.response(call)["result"]) == "asked"


def test_the_servers_own_stream_is_resumed_from_its_last_event(open_session, server):
    def stream(request):
        number = int(request.headers.get("Last-Event-ID", 0)) + 1
        request.start_stream()
        request.send_event(
            {"method": "notifications/message", "params": {"data": number}}, id=number, retry=50
        )
        if number == 3:
            request.wait_until_closed()

    server.on_get = stream
    client = open_session()
    assert [client.receive()["params"]["data"] for _ in range(3)] == [1, 2, 3]


def test_a_broken_subscription_is_renewed(remotes, connect, server):
    def listen(request):
        request.start_stream()
        request.send_event({"method": "notifications/tools/list_changed"})

    server.routes["/mcp"] = listen
    client = connect(remotes.daemon, "mcp", "run", remotes.add(server.url))
    request_id = client.start("subscriptions/listen", {"_meta": META})
    assert [client.receive()["method"] for _ in range(2)] == ["notifications/tools/list_changed"] * 2
    client.send({"method": "notifications/cancelled", "params": {"requestId": request_id}})


@pytest.mark.parametrize(
    ("fail", "expected", "part"),
    [
        (lambda request: request.reply(502, "<h1>down\x1b</h1>"), "LOST", "502 Bad Gateway: <h1>down\\u{1b}"),
        (lambda request: request.reply(429, "slow down"), "SERVER_FAILED", "did not carry out"),
        (lambda request: request.reply(200, "<html>"), "LOST", "no JSON-RPC answer"),
        (lambda request: request.start_stream(), "LOST", "ended without an answer"),
        (lambda request: request.connection.shutdown(2), "LOST", "the connection broke"),
        (lambda request: request.reply(200, " " * (33 << 20)), "LOST", "longer than 32MiB"),
        (
            lambda request: request.start_stream() or request.wfile.write(b"data:" * (7 << 20)),
            "LOST",
            "32MiB",
        ),
    ],
)
def test_a_failed_http_request_fails_only_its_own_call(open_session, server, fail, expected, part):
    server.tools["fail"] = lambda request: fail(request) and None
    client = open_session()
    assert text(client.call("write")) == "written"
    failure = client.call("fail")
    assert (reason(failure), part in text(failure)) == (expected, True), failure
    assert outcome(client.call("echo")) == "echo"
    assert (server.calls.count("fail"), len(server.sessions)) == (1, 1)


@pytest.mark.parametrize(("status", "sent"), [(429, 2), (408, 1), (409, 1), (499, 1), (303, 1)])
def test_only_a_clear_refusal_leaves_the_key_unused(open_session, server, status, sent):
    server.tools["write"] = lambda request: request.reply(status, Location="/result")
    client, key = open_session(), {"sandboxd/idempotency-key": f"key-{status}"}
    for _ in range(2):
        assert client.call("write", _meta=key)["isError"]
    assert len(server.calls) == sent


def test_a_lost_answer_of_a_read_only_tool_is_retried(open_session, server):
    server.tools["flaky"] = lambda request: "fine" if len(server.calls) > 1 else request.reply(503)
    assert outcome(open_session("side_effects.flaky = 'read_only'").call("flaky")) == "fine"


def test_a_server_that_is_down_is_named_and_fails_no_later_request(remotes, connect, server):
    port = server.port
    server.close()
    client = connect(remotes.daemon, "mcp", "run", remotes.add(server.url))
    error = client.request("initialize", {"protocolVersion": "2025-11-25"})["error"]
    assert f"could not reach localhost:{port}" in error["message"]
    server.__init__(socket.create_server(("127.0.0.1", port)))
    assert client.initialize()["protocolVersion"] == "2025-11-25"


@pytest.mark.parametrize("status", [404, 400])
def test_a_session_that_the_server_has_lost_is_renewed_and_lost_state_is_reported_once(
    open_session, server, status
):
    server.unknown_session_status = status
    client = open_session("side_effects.echo = 'read_only'")
    for _ in range(2):
        server.sessions.clear()
        assert outcome(client.call("echo")) == "echo"
    assert outcome(client.call("write")) == "written"
    server.sessions.clear()
    assert [outcome(client.call("write")) for _ in range(2)] == ["STATE_LOST", "written"]
    assert server.calls == ["echo", "echo", "write", "write"]


@pytest.mark.parametrize("is_stateless", [False, True])
def test_a_timeout_cancels_the_call_and_says_that_its_work_may_continue(
    remotes, connect, server, is_stateless
):
    _, closed = hang(server)
    name = remotes.add(server.url, "timeout = '1s'\ncheck_arguments = false")
    client, meta = connect(remotes.daemon, "mcp", "run", name), {"_meta": META} if is_stateless else {}
    if not is_stateless:
        client.initialize()
    result = client.call("hang", **meta)
    assert (reason(result), "its work may continue" in text(result)) == ("TIMED_OUT", True)
    assert closed.wait(60)
    assert client.close() == 0
    assert server.has_seen("notifications/cancelled") != is_stateless


def test_headers_that_the_server_misses_are_learned_and_the_call_is_sent_again(remotes, connect, server):
    def route(request):
        error = {
            "jsonrpc": "2.0",
            "id": request.message["id"],
            "error": {"code": -32020, "message": "mismatch"},
        }
        return request.headers["Mcp-Param-Region"] or request.reply(400, error)

    server.tools["route"] = route
    server.schemas["route"] = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    client = connect(remotes.daemon, "mcp", "run", remotes.add(server.url, "check_arguments = false"))
    assert outcome(client.call("route", {"region": "a\r\nB: c"}, _meta=META)) == "=?base64?YQ0KQjogYw==?="


def test_a_redirect_within_the_origin_is_followed(open_session, server):
    server.routes["/mcp/"] = server.routes["/mcp"]
    server.routes["/mcp"] = lambda request: request.reply(307, Location="/mcp/")
    assert outcome(open_session().call("echo")) == "echo"


def test_a_secret_is_sent_in_its_header_read_anew_and_masked_in_an_echo(open_session, server, remotes):
    name = remotes.add_secret(SECRET, [f"localhost:{server.port}"])
    client = open_session(
        f"secrets = ['{name}']\nheaders = {{ Authorization = 'Bearer ${{{name}}}', X-Team = 'a' }}"
    )
    echoed = text(client.call("headers"))
    assert f"authorization: Bearer {'*' * len(SECRET)}\n" in echoed and "x-team: a" in echoed
    assert server.has_seen(f"Bearer {SECRET}")
    (remotes.daemon.folder / name).write_text(f"{SECRET}-rotated\r\n")
    server.tools["echo"] = lambda request: request.reply(500, request.headers["Authorization"])
    assert "Bearer ****" in text(client.call("echo")) and server.has_seen(f"Bearer {SECRET}-rotated\n")
    server.tools["echo"] = lambda request: request.reply(401)
    assert "did not accept the secret" in text(client.call("echo"))
    assert SECRET not in client.stderr() + remotes.daemon.log()
    assert name in [record["detail"]["secret"] for record in remotes.audit("use_secret")]


def test_a_secret_is_not_sent_to_a_port_that_another_user_has_taken(remotes, connect, server):
    name = remotes.add_secret(SECRET, [f"localhost:{server.port}"])
    entry = remotes.add(server.url, f"secrets = ['{name}']\nheaders.X-Api-Key = '${{{name}}}'")
    give_to_nobody(server)
    client = connect(remotes.daemon, "mcp", "run", entry)
    assert "belongs to uid 65534" in client.request("ping")["error"]["message"]
    assert server.received == []


def test_the_gate_checks_tools_schemas_and_keys(open_session, server):
    server.schemas["write"] = {"properties": {"n": {"type": "integer"}}}
    client = open_session("tools = ['write']")
    assert [tool["name"] for tool in client.result("tools/list")["tools"]] == ["write"]
    assert reason(client.request("tools/call", {"name": "echo"})) == "TOOL_NOT_FOUND"
    assert reason(client.call("write", {"n": "1"})) == "INVALID_ARGUMENTS"
    for _ in range(2):
        assert outcome(client.call("write", _meta={"sandboxd/idempotency-key": "once"})) == "written"
    assert server.calls == ["write"]


def test_a_pin_covers_the_tools_and_the_url(remotes, connect, server):
    name = remotes.add(f"{server.url}?key=first-key")
    assert "first-key" not in remotes.daemon.cli("mcp", "pin", name).stdout
    server.schemas["write"] = {"description": "changed"}

    def listed():
        client = connect(remotes.daemon, "mcp", "run", name)
        return [tool["name"] for tool in client.result("tools/list", {"_meta": META})["tools"]], client

    names, client = listed()
    assert names == ["echo", "headers"]
    remotes.replace("first-key", "other-key")
    assert client.process.wait(60) != 0
    assert listed()[0] == []


def test_the_helper_is_confined_and_its_crash_is_survived(start_daemon, connect, server):
    own = Remotes(start_daemon())
    started, _ = hang(server)
    client = connect(own.daemon, "mcp", "run", own.add(server.url))
    client.initialize()
    [pid] = helpers_of(own.daemon)
    status = dict(
        line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines() if ":\t" in line
    )
    assert "0" not in status["Uid"].split() + status["Gid"].split()
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    assert os.listdir(f"/proc/{pid}/root") == []
    assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
    call = client.start("tools/call", {"name": "hang"})
    assert started.wait(60)
    os.kill(pid, signal.SIGKILL)
    assert "crashed or ran out of memory" in text(client.response(call)["result"])
    assert outcome(client.call("echo")) == "echo"
    assert client.close() == 0
    eventually(lambda: helpers_of(own.daemon) == [])


def test_the_session_at_the_server_survives_a_crash_of_the_daemon(start_daemon, connect, server):
    own = Remotes(start_daemon())
    started, _ = hang(server)
    client = connect(own.daemon, "mcp", "run", name := own.add(server.url))
    client.initialize()
    assert outcome(client.call("write")) == "written"
    call, sessions, [pid] = (
        client.start("tools/call", {"name": "hang"}),
        set(server.sessions),
        helpers_of(own.daemon),
    )
    assert started.wait(60)
    database = own.daemon.folder / "state"
    target = f'"{name}/hang"'.encode()
    eventually(lambda: any(target in file.read_bytes() for file in database.glob("*.db*")))
    own.daemon.restart()
    assert reason(client.response(call)) == "LOST"
    assert outcome(client.call("echo")) == "echo"
    assert server.sessions == sessions
    eventually(lambda: not Path(f"/proc/{pid}/fd/0").exists())
    assert client.close() == 0
    assert server.sessions == set()


def test_the_reference_server_works_through_its_own_restart(remotes, connect):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = SDKS / "node_modules/@modelcontextprotocol/server-everything/dist/index.js"

    @contextmanager
    def running():
        options = {"env": {"PORT": str(port)}, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen([NODE, program, "streamableHttp"], **options) as process:
            try:
                assert any(b"listening" in line for line in process.stderr)
                yield
            finally:
                process.kill()

    client = connect(remotes.daemon, "mcp", "run", name := remotes.add(f"http://localhost:{port}/mcp"))
    with running():
        assert "echo" in remotes.daemon.cli("mcp", "pin", name).stdout
        client.initialize()
        slow = client.call(
            "trigger-long-running-operation", {"duration": 0.1, "steps": 2}, _meta={"progressToken": 1}
        )
        assert "completed" in text(slow)
        assert [message["method"] for message in client.skipped].count("notifications/progress") == 2
    with running():
        assert [outcome(client.call("echo", {"message": "a"})) for _ in range(2)] == ["STATE_LOST", "Echo: a"]
