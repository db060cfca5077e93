"""Tests of a fleet. They share one fleet and change it as they go, so they must run in order."""

import asyncio
import itertools
import json
import os
import re
import socket
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest
from fleet_client import (
    find_groups,
    group_on,
    node_of,
    node_of_network,
    nodes_that_take_runs,
    run_on,
    run_with_flags,
    running_fleet,
)

import sandboxd
from fleet import CLIENT_ADDRESS, NEWCOMER, NEWCOMER_ADDRESS, NODES, PROXY, Fleet, client_machine, disconnect
from harness import SANDBOXD, eventually
from sandboxd import errors, v1


def run_with_key(key, proxy=None):
    """Runs `hostname` under a key. That prints the Run's id, so a second execution has different output."""
    env = os.environ | {"SANDBOXD_ADDRESS": proxy} if proxy else None
    done = subprocess.run(
        [SANDBOXD, "run", "--key", key, "--", "hostname"], capture_output=True, text=True, env=env
    )
    return done.returncode, (done.stdout + done.stderr).strip()


def assert_replayed(results, nodes):
    for key, run_id in results.items():
        if node_of(run_id) in nodes:
            assert run_with_key(key) == (0, run_id)


def assert_unavailable(results, node):
    for key, run_id in results.items():
        if node_of(run_id) == node:
            status, output = run_with_key(key)
            assert status == 125 and f"the home of this key is node {node}, which is down" in output, output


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
    with running_fleet() as fleet:
        yield fleet


@pytest.fixture(scope="module")
def results(fleet):
    """Maps keys to what `run --key` printed for them. Every node is the home of at least four of the keys."""
    results = {}
    for key in (f"job-{number}" for number in itertools.count()):
        status, results[key] = run_with_key(key)
        assert status == 0 and len(results) < 200, results
        if all([*map(node_of, results.values())].count(node) >= 4 for node in NODES):
            return results


@pytest.fixture(scope="module")
def groups(fleet):
    return find_groups()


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
    """A stalled connection would be dropped and reopened, which makes a client with `patience=0` raise."""
    with sandboxd.Client(patience=0) as impatient, client.create_run() as run:
        same_run = impatient.get_run(run.id)
        with same_run.stream("yes"):
            data = os.urandom(3 << 20)
            for _ in range(3):
                assert same_run.exec(["cat"], stdin=data).raw_stdout.data == data


def test_a_name_that_only_resembles_an_id_reaches_a_node(client):
    with pytest.raises(errors.NotFound):
        client.create_run(snapshot="base-" + "0123456789" * 4)
    with pytest.raises(errors.InvalidArgument, match="not a full id"):
        client.get_run("mcp-server-sequentialthinking")


def test_a_prefix_of_an_id_is_refused_on_whichever_node_it_reaches(client):
    for node in NODES:
        with run_on(client, node) as run, pytest.raises(errors.InvalidArgument, match="not a full id"):
            client.get_run(run.id[:-1])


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


def test_a_key_that_the_proxy_cannot_read_is_refused(client):
    env = {f"V{number}": "x" * 30_000 for number in range(6)}
    with client.create_run(env=env) as run:
        run.exec("true").check()
    with pytest.raises(errors.FailedPrecondition, match="home"):
        client.create_run(env=env, key="large")


def test_a_keyed_tool_call_is_made_once_whichever_session_repeats_it(client):
    replayed = []
    for _ in range(4):
        with client.start_mcp("kit") as session:
            replayed.append(session.call_tool("echo", {"text": "hi"}, key="tool").response.replayed)
    assert replayed == [False, True, True, True]

    with client.start_mcp("kit") as session:
        session.call_tool("echo", {"text": "this may have changed the server's state"})
        with pytest.raises(errors.FailedPrecondition, match="own_keys"):
            session.call_tool("echo", {"text": "hi"}, key="tool")
    with client.start_mcp("kit", own_keys=True) as session:
        session.call_tool("echo", {"text": "first"})
        assert session.call_tool("echo", {"text": "hi"}, key="tool").response.replayed


async def test_a_tool_calls_key_covers_the_variables_of_a_session_that_moves(fleet: Fleet) -> None:
    async def balances(account: str) -> list[str]:
        """Makes calls one after another without waiting, so that some begin while the session moves."""

        async def balance(number: int) -> str:
            await asyncio.sleep(number / 100)
            try:
                return (
                    await session.call_tool("shell", {"line": "echo $ACCOUNT"}, key="balance")
                ).text.strip()
            except errors.KeyReused:
                return "reused"

        async with client.start_mcp("kit", env={"ACCOUNT": account}) as session:
            return await asyncio.gather(*map(balance, range(10)))

    async with sandboxd.AsyncClient() as client:
        assert await balances("a") == ["a"] * 10
        assert await balances("b") == ["reused"] * 10
        assert await balances("a") == ["a"] * 10


def test_a_relayed_tool_call_has_a_key_only_at_its_servers_home(fleet):
    def call(*flags):
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test"}}
        keyed = {
            "name": "shell",
            "arguments": {"line": "hostname"},
            "_meta": {"sandboxd/idempotency-key": "relayed"},
        }
        command = [SANDBOXD, "mcp", "run", *flags, "kit"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as relay:
            for id, (method, params) in enumerate([("initialize", hello), ("tools/call", keyed)]):
                message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
                print(json.dumps(message), file=relay.stdin, flush=True)
                answer = relay.stdout.readline()
                if method == "initialize":
                    print('{"jsonrpc": "2.0", "method": "notifications/initialized"}', file=relay.stdin)
        return answer

    assert "KEY_AWAY_FROM_HOME" in call()
    [answer] = {call("--own-keys") for _ in range(3)}
    assert node_of(json.loads(answer)["result"]["content"][0]["text"].strip()) in NODES


def test_a_snapshot_is_deleted_on_whichever_nodes_have_it(fleet, client):
    def holders():
        listings = {
            node: subprocess.check_output(fleet.on_node(node, "snapshot", "ls", "-q")) for node in NODES
        }
        return [node for node, names in listings.items() if b"plain" in names]

    def by_command_line(name):
        subprocess.run([SANDBOXD, "snapshot", "rm", name], check=True)

    for delete in client.delete_snapshot, by_command_line:
        for nodes in [*([node] for node in NODES), list(NODES)]:
            for node in nodes:
                with run_on(client, node) as run:
                    run.snapshot("plain")
            assert holders() == nodes
            delete("plain")
            assert holders() == []
    with pytest.raises(errors.NotFound):
        client.delete_snapshot("plain")


@pytest.mark.parametrize(
    "arguments",
    [
        "image pull example.com/some",
        "image import /dev/null some",
        "image build --dry-run --tag some --file /dev/null /",
        "image prune",
        "image rm some",
        "mcp install kit",
        "drain",
        "config reload",
    ],
)
def test_a_change_that_would_reach_only_one_node_is_refused(fleet, arguments):
    done = subprocess.run([SANDBOXD, *arguments.split()], capture_output=True, text=True)
    assert done.returncode == 1 and "only one node" in done.stderr, done.stderr


def test_the_sdk_and_the_cli_list_the_runs_and_snapshots_of_every_node(client: sandboxd.Client) -> None:
    with ExitStack() as stack:
        runs = [stack.enter_context(run_on(client, node)) for node in ["c3", "a", "a-b", "a"]]
        names = [run.snapshot(f"{run.id}.listed").name for run in runs]
        for name in names:
            stack.callback(client.delete_snapshot, name)
        assert [run.id for run in client.list_runs()] == [run.id for run in runs]
        assert client.list_runs(labels={"no": "such"}) == []
        assert [snapshot.name for snapshot in client.list_snapshots()] == sorted(names)

        def listed(*command):
            return subprocess.check_output([SANDBOXD, *command, "-q"], text=True).split()

        assert listed("ls") == [run.id for run in runs]
        assert listed("snapshot", "ls") == sorted(names)


def open_channel(fleet: Fleet) -> grpc.aio.Channel:
    """Opens a channel to the proxy that shares its connection with no other channel."""
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials((fleet.folder / "ca.pem").read_bytes()),
        grpc.access_token_call_credentials(fleet.env["SANDBOXD_TOKEN"]),
    )
    return grpc.aio.secure_channel(f"{PROXY}:7443", credentials, [("grpc.use_local_subchannel_pool", 1)])


@pytest.mark.parametrize(
    "method",
    [
        "RunService/ListRuns",
        "SnapshotService/ListSnapshots",
        "ApprovalService/ListApprovals",
        "ApprovalService/WatchApprovals",
        "ImageService/ListImages",
        "ImageService/ExportImage",
        "AuditService/ReadAudit",
        "AuditService/VerifyAudit",
    ],
)
async def test_a_read_that_would_cover_only_one_node_is_refused(fleet: Fleet, method: str) -> None:
    async with open_channel(fleet) as channel:
        with pytest.raises(grpc.aio.AioRpcError, match="only one node") as raised:
            await channel.unary_stream(f"/sandboxd.v1.{method}")(b"", timeout=60).read()
    assert set(raised.value.trailing_metadata()["sandboxd-nodes"].split("/")) == NODES.keys()


def test_a_client_whose_machine_vanishes_loses_its_hold(fleet: Fleet) -> None:
    def is_alive(run_id: str) -> bool:
        return run_id in subprocess.check_output(fleet.on_node(node_of(run_id), "ls", "-q"), text=True)

    def proxy_connections() -> list[str]:
        command = ["ss", "-Htno", "state", "established", "dst", CLIENT_ADDRESS]
        return subprocess.check_output(command, text=True).splitlines()

    with client_machine() as on_client:
        command = [*on_client, SANDBOXD, "run", "--", "sh", "-c", "hostname; sleep 600"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as cli:
            try:
                run_id = cli.stdout.readline().strip()
                # TCP sends keepalives only once all data has been acknowledged.
                eventually(lambda: all("keepalive" in line for line in proxy_connections()))
                assert is_alive(run_id)
                disconnect("client")
            finally:
                cli.kill()
    eventually(lambda: not proxy_connections())
    eventually(lambda: not is_alive(run_id))


def test_the_frontends_together_cannot_reach_the_proxys_connection_limit(fleet: Fleet) -> None:
    config = fleet.proxy_config()
    total, *frontends = map(int, re.findall(r"^  maxconn (\d+)", config, re.MULTILINE))
    assert len(frontends) == config.count("\nfrontend ") and sum(frontends) < total


async def test_one_address_cannot_take_every_connection_to_the_homes(
    fleet: Fleet, results: dict[str, str]
) -> None:
    path, message = "/sandboxd.v1.McpService/CallTool", v1.CallToolRequest(tool="x" * 100).SerializeToString()
    held: list[grpc.aio.StreamStreamCall] = []

    async def hold_a_request(channel: grpc.aio.Channel) -> None:
        """Sends a request to a home and does not finish it, so that it stays open."""
        held.append(channel.stream_stream(path)(metadata=[("sandboxd-mcp-home", f"server-{len(held)}")]))
        await held[-1].write(message)

    async def is_refused(channel: grpc.aio.Channel) -> bool:
        probe = channel.unary_unary(path)(message, metadata=[("sandboxd-mcp-home", "kit")])
        return "too many open requests" in await probe.details()

    key, run_id = next(iter(results.items()))
    async with open_channel(fleet) as first, open_channel(fleet) as second:
        while not await is_refused(first):
            assert len(held) < 1500
            for channel in [first, second] * 4:
                await hold_a_request(channel)
        with client_machine() as on_client:
            command = [*on_client, SANDBOXD, "run", "--key", key, "--", "hostname"]
            assert subprocess.check_output(command, text=True).strip() == run_id
        for request in held:
            request.cancel()
    eventually(lambda: run_with_key(key) == (0, run_id))


def test_a_node_is_drained_with_no_failed_call(fleet, client, results, groups):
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
            assert "draining" in run_with_flags("--network", group_on(groups, "a-b"))
            call.write("\n")
            assert len(call.wait().check().stdout.split()) == 100000
        assert drain.poll() is None
        old.destroy()
        assert drain.wait() == 0
        assert_replayed(results, NODES)
        [node] = [node["ID"] for node in fleet.ask_nomad("nodes") if node["Name"] == "a-b"]
        fleet.nomad("node", "drain", "-enable", "-yes", "-detach", node)
        eventually(lambda: fleet.members() == {"a", "c3"})
        assert nodes_that_take_runs(client) == {"a", "c3"}
    assert_unavailable(results, "a-b")
    assert_replayed(results, {"a", "c3"})
    refusal = run_with_flags("--network", group_on(groups, "a-b"))
    assert "the home of this network or volume is node a-b, which is down" in refusal


def test_a_node_that_dies_gives_clear_errors_for_its_runs_and_harms_no_other(fleet, client, results):
    doomed = run_on(client, "c3")
    with run_on(client, "a") as other, no_call_fails(lambda: other.exec("true").check()):
        with other.stream("read line; echo whole", open_stdin=True, timeout=300) as call:
            # The timeout is long enough to outlast the time before HAProxy notices that the node is dead.
            with sandboxd.Client(patience=10) as impatient:
                waiting = impatient.get_run(doomed.id).start("sleep 600")
                fleet.power_off("c3")
                with pytest.raises(errors.ConnectionLost, match="node that this id names is down"):
                    waiting.wait()
                with pytest.raises(errors.Unavailable):
                    impatient.delete_snapshot("plain")
            with (
                sandboxd.Client(patience=0) as impatient,
                pytest.raises(errors.Unavailable, match="every node"),
            ):
                impatient.list_runs()
            assert_unavailable(results, "c3")
            assert nodes_that_take_runs(client) == {"a"}
            # Nomad notices the dead node later than HAProxy does, and then makes HAProxy reload its config.
            eventually(lambda: fleet.members() == {"a"})
            output = subprocess.run([SANDBOXD, "exec", doomed.id, "--", "true"], capture_output=True)
            assert output.returncode == 125 and b"node that this id names is down" in output.stderr
            call.write("\n")
            assert call.wait().stdout == "whole\n"
    assert_unavailable(results, "c3")


def test_a_node_that_joins_takes_runs_and_moves_no_key(fleet, client, results, groups):
    fleet.boot(NEWCOMER, NEWCOMER_ADDRESS)
    eventually(lambda: NEWCOMER in fleet.members())
    eventually(lambda: nodes_that_take_runs(client) == {"a", NEWCOMER})
    for arguments, problem in [(["init"], "already"), (["add", NEWCOMER], "would run again")]:
        done = fleet.key_homes(*arguments)
        assert done.returncode == 1 and problem in done.stderr
    assert_replayed(results, {"a"})
    assert_unavailable(results, "a-b")
    assert_unavailable(results, "c3")
    assert all(node_of_network(group) == "a" for group, node in groups.items() if node == "a")


def test_forgetting_a_node_frees_its_keys_and_no_others(fleet, results):
    def forget(node, *newcomer):
        """Makes the fleet forget `node`, and returns the nodes on which its keys run afterwards."""
        assert fleet.key_homes("forget", node, *newcomer).returncode == 0
        keys = [key for key, run_id in results.items() if node_of(run_id) == node]
        eventually(lambda: run_with_key(keys[0])[0] == 0)
        return {node_of(run_with_key(key)[1]) for key in keys}

    assert forget("c3", NEWCOMER) == {NEWCOMER}
    assert_unavailable(results, "a-b")
    assert forget("a-b") <= {"a", NEWCOMER}
    assert_replayed(results, {"a"})
    assert fleet.key_homes("show").stdout == f"a\thome\trunning\n{NEWCOMER}\thome\trunning\n"


@pytest.mark.parametrize("loss", ["machine", "state directory"])
def test_a_reinstalled_home_runs_no_key_again_until_it_is_forgotten(fleet: Fleet, loss: str) -> None:
    def takes_runs() -> bool:
        output = subprocess.run([SANDBOXD, "run", "--", "hostname"], capture_output=True, text=True).stdout
        return node_of(output.strip()) == "a"

    def is_refused_as_reinstalled() -> bool:
        status, output = run_with_key(key)
        assert status == 125, output
        return "node a, which has been reinstalled" in output

    def is_refused_by_the_node(proxy: str) -> bool:
        status, output = run_with_key(key, proxy)
        assert status == 125, output
        return "the home of this key has been reinstalled" in output

    results = {}
    while len(results) < 2:
        status, run_id = run_with_key(key := uuid.uuid4().hex)
        assert status == 0, run_id
        if node_of(run_id) in ("a", NEWCOMER):
            results[node_of(run_id)] = key, run_id
    key, first_run_id = results["a"]

    with fleet.proxy_without_nomad() as stale_proxy:
        eventually(lambda: run_with_key(key, stale_proxy) == (0, first_run_id))
        if loss == "machine":
            fleet.reinstall("a", NODES["a"])
        else:
            fleet.lose_state("a")
        eventually((fleet.folder / "a/state/sandboxd.db").exists)
        eventually(lambda: is_refused_as_reinstalled() and takes_runs())
        eventually(lambda: is_refused_by_the_node(stale_proxy))
    assert is_refused_as_reinstalled()
    assert "a\thome\treinstalled\n" in fleet.key_homes("show").stdout

    assert fleet.key_homes("forget", "a", "a").returncode == 0
    eventually(lambda: run_with_key(key)[0] == 0)
    status, second_run_id = run_with_key(key)
    assert (status, node_of(second_run_id)) == (0, "a") and second_run_id != first_run_id
    assert_replayed(dict([results[NEWCOMER]]), {NEWCOMER})


def test_a_home_keeps_its_keys_when_its_machine_restarts(fleet: Fleet) -> None:
    keys = (f"restart-{number}" for number in itertools.count())
    key = next(key for key in keys if node_of(run_with_key(key)[1]) == "a")
    first, homes = run_with_key(key), fleet.key_homes("show").stdout
    fleet.power_off("a")
    fleet.boot("a", NODES["a"])
    eventually(lambda: run_with_key(key) == first)
    eventually(lambda: fleet.key_homes("show").stdout == homes)


def test_an_added_home_takes_no_network_until_the_operator_spreads_them(fleet: Fleet) -> None:
    def change_homes(*arguments: str) -> str:
        done = fleet.key_homes(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def node_of_new_network() -> str:
        return node_of_network(uuid.uuid4().hex)

    [node] = [node["ID"] for node in fleet.ask_nomad("nodes") if node["Name"] == NEWCOMER]
    fleet.nomad("node", "eligibility", "-disable", node)
    change_homes("forget", NEWCOMER)
    fleet.nomad("node", "eligibility", "-enable", node)
    eventually(lambda: f"server {NEWCOMER} abns" not in fleet.proxy_config())
    assert f"{NEWCOMER}\thome of keys only" in change_homes("add", NEWCOMER, "--forget-moved-keys")
    eventually(lambda: f"server {NEWCOMER} abns" in fleet.proxy_config())
    eventually(lambda: node_of(run_with_key(uuid.uuid4().hex)[1]) == NEWCOMER)
    assert {node_of_new_network() for _ in range(12)} == {"a"}

    assert "--none-in-use" in fleet.key_homes("spread-groups").stderr
    change_homes("spread-groups", "--none-in-use")
    eventually(lambda: node_of_new_network() == NEWCOMER)
