"""Tests of Run options, egress, ports, snapshots, MCP sessions and remote callers."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandboxd
from authority import Authority
from harness import KIT, SLOWDOWN, eventually
from sandboxd import Ending, ToolEnding, errors, v1

ECHO_SERVER = """
import socket
listener = socket.create_server(("127.0.0.1", 7000))
print("ready", flush=True)
while peer := listener.accept()[0]:
    peer.sendall(peer.makefile("rb").read())
    peer.close()
"""


def test_options_reach_the_run_and_an_error_in_the_block_destroys_it(client, tmp_path):
    (tmp_path / "note").write_text("mounted")
    secret = sandboxd.Secret("TOKEN", "hunter2-hunter2", hosts=["api.example.com"], headers=["X-Key"])
    options = {"labels": {"a": "b"}, "env": {"A": "c"}, "mounts": [sandboxd.Mount(tmp_path, "/data")]}
    with (
        pytest.raises(KeyError),
        client.create_run(memory="0.5G", allow=["api.example.com"], secrets=[secret], **options) as run,
    ):
        assert run.info.caps.memory_bytes == 512 << 20
        assert run.info.secrets[0].headers == ["x-key"]
        assert [found.id for found in client.list_runs(labels={"a": "b"})] == [run.id]
        output = run.exec("cat /data/note; echo $A $TOKEN").stdout
        assert output.startswith("mountedc ") and "hunter2" not in output + repr(secret)
        run.update_secret("TOKEN", "hunter3-hunter3")
        raise KeyError
    with pytest.raises(errors.RunNotFound):
        run.refresh()


def test_a_run_is_found_by_its_name_or_an_id_prefix_and_its_handle_keeps_the_whole_id(client):
    with client.create_run(name="web") as run:
        assert run.info.name == "web"
        by_name, by_prefix = client.get_run("web"), client.get_run(run.id[:-4])
        assert by_name.id == by_prefix.id == run.id
        by_name.files.write("note", "text")
        assert by_prefix.exec("cat note").stdout == "text"
        with pytest.raises(errors.AlreadyExists):
            client.create_run(name="web")
    with client.create_run(name="web") as successor:
        with pytest.raises(errors.RunNotFound):
            by_name.files.list_dir()
        by_name.destroy()
        assert successor.exec("true").ok


def test_one_rule_as_a_string_is_refused_and_not_read_as_a_star(client):
    with pytest.raises(TypeError, match="takes a list"):
        client.create_run(allow="*.example.com")


def test_egress_is_changed_on_a_live_run(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        connect = ["bash", "-c", f"echo >/dev/tcp/127.0.0.1/{port}"]
        run.allow("example.com", host_ports=[port])
        assert run.exec(connect).ok and listener.accept()[0].recv(1) == b"\n"
        run.revoke("example.com")
    denials = run.exec(["getent", "hosts", "example.com"]).call.result.denials
    assert ({denial.missing_rule for denial in denials}, list(run.info.egress.host_ports)) == (
        {"example.com"},
        [port],
    )


def test_a_forwarded_port_carries_both_ways_and_passes_on_a_half_close(run):
    data = bytes(range(256)) * 20_000
    with run.forward(7000) as forward:
        with (
            pytest.raises(ConnectionResetError),
            socket.create_connection(("127.0.0.1", forward.port)) as early,
        ):
            early.recv(1)
        next(iter(run.start(["python3", "-c", ECHO_SERVER])))
        with socket.create_connection(("127.0.0.1", forward.port)) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert connection.makefile("rb").read() == data
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", forward.port))


def test_a_snapshot_is_copied_and_a_run_is_paused(client, run):
    run.files.write("note", "saved")
    run.snapshot("ready")
    run.pause()
    with pytest.raises(errors.FailedPrecondition):
        run.exec("true")
    run.resume()
    with client.create_run(snapshot="ready") as copy:
        assert copy.files.read("note") == b"saved"
    assert [snapshot.name for snapshot in client.list_snapshots()] == ["ready"]
    client.delete_snapshot("ready")
    assert client.list_snapshots() == []


def test_a_run_that_is_kept_alive_outlasts_its_ttl_but_not_its_client(daemon, run):
    ttl = 3 * SLOWDOWN
    with sandboxd.Client() as client:
        client.get_run(run.id).keep_alive(ttl)
        assert run.exec(["sleep", str(ttl + 1)]).ending is Ending.EXITED
    eventually(lambda: run.refresh().state == v1.RUN_STATE_EXPIRED)
    with pytest.raises(errors.RunEnded):
        run.exec("true")


def test_a_full_host_refuses_or_is_waited_for(start_daemon):
    start_daemon("capacity.max_runs = 1")
    with sandboxd.Client() as client, ThreadPoolExecutor(1) as pool:
        with client.create_run():
            waiting = pool.submit(client.create_run, wait=600)
            with pytest.raises(errors.HostFull) as refusal:
                client.create_run(wait=0.2)
            assert refusal.value.retry_after > 0 and not waiting.done()
        waiting.result().destroy()


def test_a_held_call_names_its_approval(start_daemon, tmp_path):
    (tmp_path / "policy").write_text("""
        permit (principal, action, resource);
        @id("held") @ask("look") forbid (principal, action == Action::"exec", resource);""")
    daemon = start_daemon(f"policy.file = '{tmp_path}/policy'")
    with sandboxd.Client() as client, client.create_run() as run:
        with pytest.raises(errors.ApprovalRequired) as held:
            run.exec("true")
        assert held.value.approval_id in daemon.cli("approvals", "ls").stdout


def test_an_mcp_server_is_called_and_comes_back_after_a_restart(start_daemon):
    daemon = start_daemon(KIT)
    with sandboxd.Client() as client, client.start_mcp("kit") as session:
        assert [server.name for server in client.list_mcp_servers()] == ["kit"]
        assert "shell" in [tool.name for tool in session.list_tools()]
        first = session.call_tool("shell", {"line": "hostname"}, key="k")
        daemon.restart()
        repeat = session.call_tool("shell", {"line": "hostname"}, key="k")
        with pytest.raises(errors.FailedPrecondition, match="the server was restarted"):
            session.call_tool("shell", {"line": "hostname"})
        fresh = session.call_tool("shell", {"line": "hostname"})
        assert (fresh.ok, fresh.ending) == (
            True,
            ToolEnding.RESULT,
        ) and first.text == repeat.text != fresh.text
        with pytest.raises(errors.NotFound):
            session.call_tool("absent")


async def test_a_canceled_tool_call_ends_with_its_server(start_daemon):
    daemon = start_daemon(KIT)
    async with sandboxd.AsyncClient() as client, client.start_mcp("kit") as session:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.call_tool("shell", {"line": "sleep 600"}), SLOWDOWN)
        assert daemon.run_ids() == []
        assert (await session.call_tool("echo", {"text": "back"})).text == "back"


def test_a_remote_caller_is_known_by_a_certificate_or_a_token(start_daemon, tmp_path):
    authority = Authority(tmp_path, ["127.0.0.1"])
    start_daemon(f"""
        [remote]
        listen = "127.0.0.1:7443"
        certificate = "{tmp_path}/server.pem"
        key = "{tmp_path}/server.key"
        client_ca = "{tmp_path}/ca.pem"
        [remote.tokens]
        issuer = "{Authority.ISSUER}"
        audience = "sandboxd"
        jwks = "{tmp_path}/jwks.json"
        """)
    (tmp_path / "token").write_text(authority.token("bob") + "\n")

    def connect(**options):
        return sandboxd.Client("https://127.0.0.1:7443", ca_file=tmp_path / "ca.pem", **options)

    with connect(**authority.certify("alice")) as alice:
        with alice.create_run() as run, connect(token_file=tmp_path / "token") as bob:
            assert run.exec("true").ok and (run.info.owner, bob.get_host().caller) == (
                "acme/alice",
                "acme/bob",
            )
            with pytest.raises(errors.PermissionDenied):
                bob.create_run(allow=["example.com"])
    with connect() as nobody, pytest.raises(errors.Unauthenticated):
        nobody.list_runs()
