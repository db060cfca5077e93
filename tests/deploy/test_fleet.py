"""One fleet through its life, so these go in order."""

import os
import socket
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

import sandboxd
from fleet import NODES, Fleet
from harness import CHECKOUT, SANDBOXD, eventually
from sandboxd import errors

CONFIG = f"""
profiles.default = {{ disk = "16MiB", memory = "64MiB" }}
mcp.kit = {{ command = ["python3", "/kit.py"], mounts = ["{CHECKOUT}/tests/src/mcp/kit.py:/kit.py"] }}
"""


def node_of(id):
    return id.rpartition("-")[0]


def nodes_that_take_runs(client):
    nodes = set()
    for _ in range(60):
        with client.create_run() as run:
            nodes.add(node_of(run.id))
    return nodes


def is_up():
    with suppress(errors.Unavailable), sandboxd.Client(patience=1) as client:
        return nodes_that_take_runs(client) == NODES.keys()


def run_on(client, node):
    def attempt():
        run = client.create_run()
        return run if node_of(run.id) == node else run.destroy()

    return eventually(attempt)


@contextmanager
def no_call_fails(work):
    """Repeats `work` until the block ends, and once more after that."""
    is_over = threading.Event()

    def repeat():
        while not is_over.wait(0.02):
            work()
        work()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
        repeating.result()


@pytest.fixture(scope="module")
def fleet():
    fleet = Fleet()
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        stack.callback(fleet.close)
        for name, value in fleet.env.items():
            patch.setenv(name, value)
        fleet.start(CONFIG)
        eventually(is_up)
        yield fleet


@pytest.fixture
def client(fleet):
    with sandboxd.Client() as client:
        yield client


@pytest.mark.parametrize("node", NODES)
def test_every_kind_of_request_reaches_its_runs_node(client, node, tmp_path):
    data = os.urandom(3 << 20)
    with run_on(client, node) as run:
        assert run.exec("hostname").stdout.strip() == run.refresh().id
        assert run.exec(["cat"], stdin=data).raw_stdout.data == data
        run.files.write("long/" * 50 + "name", data)
        assert run.files.read("long/" * 50 + "name") == data
        run.files.download("long", tmp_path / "copy")
        run.files.upload(tmp_path / "copy", "again")
        next(iter(run.start(["python3", "-u", "-m", "http.server", "8000"])))
        with (
            run.forward(8000) as forward,
            socket.create_connection(("127.0.0.1", forward.port)) as connection,
        ):
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert b"again/" in connection.makefile("rb").read()
        assert "exec" in subprocess.check_output([SANDBOXD, "audit", "--run", run.id], text=True)
        name = run.snapshot(f"{run.id}.ready").name
    for _ in range(5):
        with client.create_run(snapshot=name) as copy:
            assert (node_of(copy.id), len(copy.files.list_dir())) == (node, 2)
    client.delete_snapshot(name)


def test_a_reader_that_stalls_holds_up_no_other_call_on_its_connection(client):
    """A stalled connection would be dropped and made anew, which a client with no patience reports."""
    with sandboxd.Client(patience=0) as hasty, client.create_run() as run:
        twin = hasty.get_run(run.id)
        with twin.stream("yes"):
            data = os.urandom(3 << 20)
            for _ in range(3):
                assert twin.exec(["cat"], stdin=data).raw_stdout.data == data


def test_a_name_that_only_resembles_an_id_reaches_a_node(client):
    with pytest.raises(errors.NotFound):
        client.create_run(snapshot="base-" + "0123456789" * 4)
    with pytest.raises(errors.RunNotFound):
        client.get_run("mcp-server-sequentialthinking")


def test_mcp_sessions_spread_and_are_found_again(client):
    nodes = set()
    for _ in range(6):
        with client.start_mcp("kit") as session:
            first = session.info.id
            assert (session.call_tool("echo", {"text": "hi"}).text, session.info.id) == ("hi", first)
            nodes.add(node_of(first))
    assert nodes == NODES.keys()


def test_a_retried_keyed_create_gives_the_same_run_on_any_connection(client):
    for key in (uuid.uuid4().hex for _ in range(12)):
        with client.create_run(key=key) as run, sandboxd.Client() as other:
            assert other.create_run(key=key).id == run.id


def test_the_command_line_works_and_every_caller_needs_a_token(fleet, client):
    def cli(*arguments, **env):
        done = subprocess.run([SANDBOXD, *arguments], env=os.environ | env, capture_output=True, text=True)
        return (done.stdout + done.stderr).strip()

    assert {node_of(cli("run", "--", "hostname")) for _ in range(6)} == NODES.keys()
    with client.create_run() as run:
        assert cli("exec", run.id, "--", "hostname") == run.id
        assert "token" in cli("exec", run.id, "--", "true", SANDBOXD_TOKEN="")
        assert "no Run" in cli("exec", run.id, "--", "true", SANDBOXD_TOKEN=fleet.authority.token("bob"))


def test_a_node_is_drained_with_no_failed_call(fleet, client):
    def fresh_run():
        with client.create_run() as run:
            run.exec("true").check()

    old = run_on(client, "a-b")
    with no_call_fails(fresh_run):
        with old.stream("read line; seq 100000", open_stdin=True, timeout=300) as call:
            drain = subprocess.Popen(
                fleet.on_node("a-b", "drain", "--notice=5s", "--wait"), stderr=subprocess.PIPE
            )
            assert b"live Runs" in drain.stderr.readline()
            assert nodes_that_take_runs(client) == {"a", "c3"}
            call.write("\n")
            assert len(call.wait().check().stdout.split()) == 100000
        assert drain.poll() is None
        old.destroy()
        assert drain.wait() == 0
        [node] = [node["ID"] for node in fleet.ask_nomad("nodes") if node["Name"] == "a-b"]
        fleet.nomad("node", "drain", "-enable", "-yes", "-detach", node)
        eventually(lambda: fleet.members() == {"a", "c3"})
        assert nodes_that_take_runs(client) == {"a", "c3"}


def test_a_node_that_dies_gives_clear_errors_for_its_runs_and_harms_no_other(fleet, client):
    doomed = run_on(client, "c3")
    with run_on(client, "a") as other, no_call_fails(lambda: other.exec("true").check()):
        with other.stream("read line; echo whole", open_stdin=True, timeout=300) as call:
            # Enough to outlast the requests that HAProxy sends on before it knows.
            with sandboxd.Client(patience=10) as hasty:
                waiting = hasty.get_run(doomed.id).start("sleep 600")
                fleet.power_off("c3")
                with pytest.raises(errors.ConnectionLost, match="node that this id names is down"):
                    waiting.wait()
            assert nodes_that_take_runs(client) == {"a"}
            # Nomad notices later than HAProxy does, and has it reload.
            eventually(lambda: fleet.members() == {"a"})
            said = subprocess.run([SANDBOXD, "exec", doomed.id, "--", "true"], capture_output=True)
            assert said.returncode == 125 and b"node that this id names is down" in said.stderr
            call.write("\n")
            assert call.wait().stdout == "whole\n"
