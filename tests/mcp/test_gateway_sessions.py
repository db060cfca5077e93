"""Tests how the gateway maps HTTP requests to instances of servers, in both kinds of revision."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gateway_process import AS_USER, DAEMON_CONFIG, ISSUER, USER, error_of, wait_call
from harness import SLOWDOWN, eventually
from remote_fixtures import remote

SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"


def listen(kind):
    return "subscriptions/listen", {"notifications": {f"{kind}ListChanged": True}}


def test_each_user_and_each_session_has_its_own_run(gateway, gateway_daemon, user):
    first, second = gateway.client(sub=user), gateway.client(sub=user)
    others = [gateway.client(sub=user * 10), first_session := gateway.client(sub=user).initialize()]
    others.append(gateway.client(sub=user).initialize())
    assert first.call("run_id") == second.call("run_id")
    run_ids = [client.call("run_id") for client in [first, *others]]
    assert len(set(run_ids)) == 4 and set(run_ids) <= set(gateway_daemon.run_ids())
    assert f"{ISSUER}#{user}" in gateway_daemon.cli("audit", "--json").stdout

    assert first_session.delete().status_code == 204
    assert first_session.post("ping").status_code == 404
    eventually(lambda: run_ids[2] not in gateway_daemon.run_ids())


def test_an_idempotency_key_does_not_replay_another_users_result(gateway, user):
    params = {"name": "run_id", "arguments": {}, "_meta": {"sandboxd/idempotency-key": user}}
    for client in gateway.client(sub=user), gateway.client(sub=f"not-{user}"):
        assert client.result("tools/call", params)["content"][0]["text"] == client.call("run_id")


def test_each_user_keeps_a_data_folder_of_their_own(start_daemon, start_gateway):
    config = DAEMON_CONFIG.replace("mcp.both = {", "mcp.both = { data_dir = '/data',")
    gateway = start_gateway(daemon=start_daemon(config))
    assert gateway.client().call("append", text="a") == "a"
    assert gateway.client(sub="bob").call("append", text="b") == "b"
    assert gateway.client().initialize().call("append", text="c") == "ac"


def test_each_user_has_their_own_login_to_a_remote_server(start_daemon, start_gateway, site):
    server, issuer = site(remote.RemoteServer), site(remote.Issuer)
    server.issuer = issuer
    entry = (
        f"mcp.far = {{ url = '{server.url}', host_ports = [{issuer.port}], callers = ['uid:{USER.pw_uid}'] }}"
    )
    gateway = start_gateway(daemon=start_daemon(DAEMON_CONFIG + entry))
    login = [gateway.program, "mcp", "login", "far", f"--subject={ISSUER}#alice"]
    assert remote.log_in(login, env=gateway.env, **AS_USER).returncode == 0

    token = gateway.token("/mcp/far")
    for alice in gateway.client("/mcp/far", token), gateway.client("/mcp/far", token).initialize():
        assert "Bearer" in alice.call("headers")
    assert token not in "".join(server.received)
    assert "mcp login" in gateway.client("/mcp/far", sub="bob").post("tools/list").text


def test_stateless_clients_with_the_same_ids_each_get_their_own_messages(gateway, user):
    client = gateway.client(sub=user)
    with ExitStack() as stack:
        calls = [stack.enter_context(client.stream(*wait_call(n=n), request_id=1)) for n in range(3)]
        kinds = ["tools", "prompts"]
        listens = [stack.enter_context(client.stream(*listen(kind), request_id=1)) for kind in kinds]
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        assert gateway.http.post(client.url, **{**client.build("x"), "json": cancel}).status_code == 202
        for tool in "release", "test_trigger_prompt_change", "test_trigger_tool_change":
            client.call(tool)
        for n, messages in enumerate(calls):
            *progress, answer = messages
            assert [(it["params"]["progressToken"], it["params"]["progress"]) for it in progress] == [
                ("token", 0),
                ("token", 100),
            ]
            assert (answer["id"], answer["result"]["content"][0]["text"]) == (1, json.dumps({"n": n}))
        for kind, messages in zip(kinds, listens, strict=True):
            _, changed = next(messages), next(messages)
            assert changed["method"] == f"notifications/{kind}/list_changed"
            assert changed["params"]["_meta"] == {SUBSCRIPTION_ID: 1}
        assert client.cancellations() == []


def test_a_stateless_client_cancels_by_disconnecting(gateway, user):
    client = gateway.client(sub=user)
    with client.stream(*wait_call()) as messages:
        next(messages)
    canceled = eventually(client.cancellations)
    assert canceled == [it["id"] for it in client.received() if it["params"].get("name") == "wait"]


def test_in_a_session_only_a_notification_cancels(gateway, user):
    client = gateway.client(sub=user).initialize()
    with client.stream(*wait_call()) as messages:
        next(messages)
    with client.stream(*wait_call(), request_id="kept") as messages:
        assert "still open" in client.post("ping", request_id="kept").text
        client.send({"method": "notifications/cancelled", "params": {"requestId": "kept"}})
        assert [message["method"] for message in messages] == ["notifications/progress"]
    assert client.cancellations() == ["kept"]


def test_a_stateless_request_gets_log_lines_only_if_they_are_clearly_its_own(gateway, user):
    client, level = gateway.client(sub=user), {"io.modelcontextprotocol/logLevel": "info"}

    def count_lines(meta):
        with client.stream("tools/call", {"name": "test_logging_tool", "_meta": meta}) as messages:
            return len(list(messages)) - 1

    assert (count_lines({}), count_lines(level)) == (0, 3)
    with client.stream("tools/call", {"name": "wait", "_meta": {**level, "progressToken": 1}}):
        assert count_lines(level) == 0


def test_a_result_is_not_offered_to_caches_that_users_share(gateway, user):
    response = gateway.client(sub=user).post("resources/read", {"uri": "test://static-text"})
    assert (response.json()["result"]["cacheScope"], response.headers["Cache-Control"]) == (
        "private",
        "no-store",
    )


def test_in_a_session_the_servers_own_messages_find_a_stream(gateway, user):
    client = gateway.client(sub=user).initialize()
    with client.stream("tools/call", {"name": "test_sampling"}) as messages:
        assert client.send({"id": next(messages)["id"], "result": {"model": "mine"}}).status_code == 202
        assert "mine" in next(messages)["result"]["content"][0]["text"]
    with client.stream() as replaced, client.stream() as standalone:
        client.call("test_trigger_tool_change")
        assert next(standalone)["method"] == "notifications/tools/list_changed"
        client.delete()
        assert list(replaced) == list(standalone) == []


@pytest.mark.parametrize("entry", ["handshake", "silent"])
def test_an_older_server_makes_a_stateless_client_fall_back(gateway, gateway_daemon, user, entry):
    client, runs = gateway.client(f"/mcp/{entry}", sub=user), set(gateway_daemon.run_ids())
    response = client.post("tools/call", {"name": "echo"})
    assert error_of(response) == (400, -32600) and "send `initialize`" in response.text
    eventually(lambda: set(gateway_daemon.run_ids()) <= runs)
    assert client.initialize().call("echo") == "{}"


def test_a_failed_handshake_shows_the_servers_error_and_leaves_no_session(gateway, gateway_daemon, user):
    client, runs = gateway.client("/mcp/stateless", sub=user), set(gateway_daemon.run_ids())
    client.is_stateless = False
    response = client.post("initialize", {"protocolVersion": "2025-11-25"})
    assert response.json()["error"]["data"]["supported"] == ["2026-07-28"]
    assert "Mcp-Session-Id" not in response.headers
    eventually(lambda: set(gateway_daemon.run_ids()) <= runs)


def test_sessions_are_limited_for_each_user_and_in_all(start_gateway):
    gateway = start_gateway("--max-sessions=3", "--max-sessions-per-user=2")
    used = [gateway.client().initialize(), gateway.client(), gateway.client(sub="bob").initialize()]
    run_ids = [client.call("run_id") for client in used]
    for subject, status in ("alice", 429), ("carol", 503):
        response = gateway.client("/sandbox", sub=subject).post("tools/list")
        assert (response.status_code, response.headers["Retry-After"]) == (status, "5")

    # A client that has closed its standalone stream has left, but only its own user can take its place.
    with used[0].stream():
        pass
    eventually(lambda: gateway.client("/mcp/stateless").post("tools/list").status_code == 200)
    assert used[0].post("ping").status_code == 404
    assert gateway.client(sub="carol").post("tools/list").status_code == 503
    assert [client.call("run_id") for client in used[1:]] == run_ids[1:]


def test_an_idle_session_ends_and_a_stateless_client_is_told_of_the_loss(start_gateway, gateway_daemon):
    gateway = start_gateway(f"--idle-timeout={4 * SLOWDOWN}s")
    connected = gateway.client().initialize()
    with connected.stream():
        stateless, session = gateway.client(), gateway.client().initialize()
        run_ids = {session.call("run_id"), stateless.call("run_id")}
        eventually(lambda: run_ids.isdisjoint(gateway_daemon.run_ids()))
        assert connected.result("ping") == {}
    assert session.post("ping").status_code == 404
    assert stateless.result("tools/call", {"name": "echo"})["_meta"] == {"sandboxd/reason": "STATE_LOST"}
    assert stateless.call("run_id") not in run_ids


def test_one_users_open_requests_are_limited_and_do_not_affect_another(gateway, user):
    client = gateway.client(sub=user)
    with ExitStack() as stack:
        for _ in range(128):
            stack.enter_context(client.stream(*listen("tools")))
        assert client.post("tools/list").status_code == 429
        assert gateway.client(sub=f"not-{user}").call("echo") == "{}"
    eventually(lambda: client.post("tools/list").status_code == 200)


def peak_mib(gateway):
    with open(f"/proc/{gateway.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10


def test_one_users_large_messages_wait_for_each_other_and_all_arrive(start_gateway, gateway_daemon, user):
    # With this setting, the allocator gives each large block back at once.
    gateway = start_gateway(env={"MALLOC_MMAP_THRESHOLD_": str(1 << 20)})
    clients, before = [gateway.client(sub=user).initialize() for _ in range(12)], peak_mib(gateway)
    flood = {"name": "flood", "arguments": {"count": 3, "bytes": 6 << 20}}
    start_reading = threading.Event()

    def ended_calls():
        records = gateway_daemon.cli("audit", "--json", "--action=call_tool", "--outcome=result")
        return sum(user in record for record in records.stdout.splitlines())

    def read(client):
        with client.stream("tools/call", flood) as messages:
            start_reading.wait()
            return sum(1 for _ in messages)

    with ThreadPoolExecutor(len(clients)) as pool:
        counts = pool.map(read, clients)
        try:
            # The daemon has room for all the messages, so each call ends although nobody reads.
            eventually(lambda: ended_calls() == len(clients))
            for _ in range(5):
                assert gateway.client(sub=f"not-{user}").initialize().call("echo") == "{}"
        finally:
            start_reading.set()
        assert list(counts) == [4] * 12
    # Two messages exist in up to four copies each, and each other session holds the start of one.
    assert peak_mib(gateway) - before < 110


def test_a_client_that_does_not_read_holds_back_only_its_own_server(gateway, user):
    client, before = gateway.client(sub=user).initialize(), peak_mib(gateway)
    with client.stream("tools/call", {"name": "flood", "arguments": {"count": 1600}}) as messages:
        for _ in range(5):
            assert gateway.client(sub=user).initialize().call("echo") == "{}"
        assert sum(1 for _ in messages) == 1601
    assert peak_mib(gateway) - before < 40


def test_a_gateway_that_is_stopped_destroys_its_runs_first(start_gateway, gateway_daemon, user):
    gateway = start_gateway()
    run_id = gateway.client("/sandbox", sub=user).call("run_command", command="hostname").split()[0]
    assert run_id in gateway_daemon.run_ids()
    gateway.process.terminate()
    assert gateway.process.wait() == 0 and run_id not in gateway_daemon.run_ids()


def test_each_user_has_a_sandbox_of_their_own(gateway, gateway_daemon, user):
    alice, bob = gateway.client("/sandbox", sub=user), gateway.client("/sandbox", sub=f"not-{user}")
    session = gateway.client("/sandbox", sub=user).initialize()
    alice.call("write_file", path="note", content="private")
    assert "private" in alice.call("run_command", command="cat note")
    for other in bob, session:
        assert "note" not in other.call("list_files")
    reader = gateway.client("/sandbox", sub=user, scope="sandbox:tools:read_file")
    assert "private" in reader.call("read_file", path="note")
    assert (
        reader.post("tools/call", {"name": "run_command", "arguments": {"command": "true"}}).status_code
        == 403
    )

    run_id = session.call("run_command", command="hostname").split()[0]
    assert run_id in gateway_daemon.run_ids()
    session.delete()
    eventually(lambda: run_id not in gateway_daemon.run_ids())


def test_sessions_survive_a_restart_of_the_daemon_and_end_with_the_gateway(start_daemon, start_gateway):
    daemon = start_daemon(DAEMON_CONFIG)
    gateway = start_gateway(daemon=daemon)
    clients, sandbox = [gateway.client(), gateway.client().initialize()], gateway.client("/sandbox")
    run_ids = [client.call("run_id") for client in clients]
    sandbox.call("write_file", path="note", content="kept")
    daemon.kill()
    assert gateway.client(sub="bob").post("tools/list").status_code == 503
    daemon.start()
    assert [client.call("run_id") for client in clients] == run_ids
    assert "kept" in sandbox.call("read_file", path="note")
    gateway.close()
    eventually(lambda: not set(run_ids) & set(daemon.run_ids()))


def test_the_daemons_gate_still_decides(start_daemon, start_gateway):
    config = DAEMON_CONFIG.replace("mcp.both = {", "mcp.both = { tools = ['echo'],")
    config += f"mcp.private = {{ command = ['true'], callers = ['uid:{USER.pw_uid - 1}'] }}\n"
    gateway = start_gateway("--profile=missing", daemon=start_daemon(config))
    client = gateway.client()
    assert [tool["name"] for tool in client.result("tools/list")["tools"]] == ["echo"]
    assert client.post("tools/call", {"name": "run_id"}).json()["error"]["code"] == -32602
    assert gateway.client("/mcp/private").post("tools/list").status_code == 404
    response = gateway.client("/sandbox").post("tools/list")
    assert response.status_code == 502 and "missing" in response.text
