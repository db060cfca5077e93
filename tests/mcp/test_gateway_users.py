"""Tests that one user of the gateway cannot take what the others need, or use what was granted to them."""

import select
import socket
import time
from contextlib import ExitStack

import httpx

from filter_harness import audit, details, reason
from gateway_process import DAEMON_CONFIG, ISSUER, wait_call
from harness import eventually


def call(client, tool):
    return client.result("tools/call", {"name": tool, "arguments": {}})


def test_a_user_who_fills_the_host_makes_room_for_another(start_daemon, start_gateway):
    daemon = start_daemon(DAEMON_CONFIG + "capacity.max_runs = 5\n")
    gateway = start_gateway(daemon=daemon)
    working = [gateway.client().initialize() for _ in range(3)]
    run_ids = [client.call("run_id") for client in working]
    unused = gateway.client().initialize()
    # The daemon keeps the fifth Run for other callers, and a user never displaces their own sessions.
    assert gateway.client().post("tools/list").status_code == 503

    assert gateway.client("/sandbox", sub="bob").call("run_command", command="echo room").startswith("room")
    assert unused.post("ping").status_code == 404
    assert [client.call("run_id") for client in working] == run_ids

    assert gateway.client(sub="carol").call("echo") == "{}"
    # Alice now has only half of the Runs, so she keeps them.
    assert gateway.client(sub="dave").post("tools/list").status_code == 503
    assert [client.call("run_id") for client in working[1:]] == run_ids[1:]


def test_a_server_that_is_still_stopping_counts_against_its_user(start_gateway):
    gateway = start_gateway("--max-sessions-per-user=1")
    first = gateway.client().initialize()
    first.call("delay_exit", seconds=2)
    with first.stream(*wait_call()):
        ended = time.monotonic()
        first.delete()
    assert gateway.client().call("echo") == "{}"
    assert time.monotonic() - ended >= 2


def test_a_user_who_crashes_a_server_does_not_block_the_others(gateway, user):
    crasher, other = gateway.client(sub=user), gateway.client(sub=f"not-{user}")
    other.call("echo")
    eventually(lambda: reason(call(crasher, "crash")) == "SERVER_DOWN")
    assert other.call("echo") == "{}"


def test_an_approval_is_only_for_the_user_who_asked(start_daemon, start_gateway, folder):
    policy = folder / "policy.cedar"
    policy.write_text(
        'permit (principal, action, resource);@ask forbid (principal, action, resource == Tool::"both/echo");'
    )
    daemon = start_daemon(f"{DAEMON_CONFIG}policy.file = '{policy}'\n")
    gateway = start_gateway(daemon=daemon)
    alice, bob = gateway.client(), gateway.client(sub="bob")
    approval_id = details(call(alice, "echo"))["sandboxd/approval-id"]
    (request,) = [record for record in audit(daemon) if record["outcome"] == "requested"]
    assert f"{ISSUER}#alice" in str(request)
    daemon.cli("approvals", "approve", approval_id)

    refused = call(bob, "echo")
    assert reason(refused) == "APPROVAL_REQUIRED" and details(refused)["sandboxd/approval-id"] != approval_id
    assert alice.call("echo") == "{}"


def test_a_request_counts_until_it_is_answered_even_if_its_client_disconnects(start_gateway):
    gateway = start_gateway("--max-body=32M")
    first, second = gateway.client().initialize(), gateway.client().initialize()
    large = "x" * (22 << 20)

    def abandon(client, request_id="left"):
        method, params = wait_call()
        params["_meta"]["large"] = large
        with client.stream(method, params, request_id=request_id) as messages:
            assert next(messages).get("method") == "notifications/progress"

    def is_admitted(subject="alice"):
        """Sends a large request that reaches no server."""
        response = gateway.client("/mcp/unknown", sub=subject).post("tools/list", {"large": large})
        return {404: True, 429: False}[response.status_code]

    abandon(first)
    abandon(second)
    assert not is_admitted() and is_admitted("bob")
    first.send({"method": "notifications/cancelled", "params": {"requestId": "left"}})
    abandon(first, "again")
    second.call("release")
    eventually(is_admitted)


def test_bodies_beyond_a_users_budget_wait_and_delay_no_other_user(start_gateway):
    gateway = start_gateway("--max-body=32M")
    alice, url = gateway.client(), httpx.URL(gateway.url)
    headers = {**alice.headers, "Host": url.netloc.decode(), "Content-Type": "application/json"}
    headers |= {"Content-Length": 32 << 20, "Expect": "100-continue"}
    head = ["POST /mcp/both HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    with ExitStack() as stack:

        def announce_body():
            connection = stack.enter_context(socket.create_connection((url.host, url.port), timeout=60))
            connection.sendall("\r\n".join(head).encode())
            return connection

        # The status 100 shows that the gateway has begun to read a body.
        read = [announce_body(), announce_body()]
        assert [connection.recv(12) for connection in read] == [b"HTTP/1.1 100"] * 2
        waiting = announce_body()
        assert gateway.client(sub="bob").call("echo") == "{}"
        assert select.select([waiting], [], [], 0)[0] == []
        read[0].close()
        assert waiting.recv(12) == b"HTTP/1.1 100"
