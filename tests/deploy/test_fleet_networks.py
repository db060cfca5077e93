"""Tests that the Runs which share a private network or a volume meet on one node of a fleet."""

import subprocess
import uuid

import pytest
from fleet_client import find_groups, group_on, node_of, run_on, run_with_flags, running_fleet

import sandboxd
from fleet import NODES
from harness import SANDBOXD


@pytest.fixture(scope="module")
def fleet():
    with running_fleet() as fleet:
        yield fleet


@pytest.fixture(scope="module")
def groups(fleet):
    return find_groups()


@pytest.fixture
def client(fleet):
    with sandboxd.Client() as client:
        yield client


@pytest.mark.parametrize("node", NODES)
def test_runs_that_share_a_network_or_a_volume_meet_on_one_node(client, groups, node):
    group = group_on(groups, node)
    network, volume = ["--network", f"{group}.back"], ["-v", f"{group}.data:/data"]
    create = [SANDBOXD, "create", "--network", f"{group}.front", *network, "--alias", "web", *volume]
    with client.get_run(subprocess.check_output(create, text=True).strip()) as server:
        server.exec("echo shared >/data/file", user="root").check()
        next(iter(server.start(["python3", "-u", "-m", "http.server", "-d", "/data", "8000"])))
        fetch = "import urllib.request as r; print(r.urlopen('http://web:8000/file').read().decode())"
        for key in [], ["--key", uuid.uuid4().hex]:
            assert run_with_flags(*network, *key, command=["python3", "-c", fetch]) == "shared"
        assert run_with_flags(*volume, command=["cat", "/data/file"]) == "shared"

    [run_id] = {run_with_flags(*network, "--key", f"member-{node}") for _ in range(2)}
    assert node_of(run_id) == node


def test_a_group_that_is_an_id_is_on_the_node_of_that_runs_snapshots(client, groups):
    for node in NODES:
        with run_on(client, node) as run:
            snapshot = ["--snapshot", run.snapshot(f"{run.id}.ready").name]
        for flags in [], ["--key", uuid.uuid4().hex], snapshot:
            assert node_of(run_with_flags("--network", f"{run.id}.rollout", *flags)) == node
        # Such a copy is refused even if the group happens to be on the snapshot's node.
        assert "first dot" in run_with_flags("--network", group_on(groups, node), *snapshot)
        client.delete_snapshot(snapshot[1])


def test_a_request_that_could_split_a_network_or_a_volume_is_refused(fleet):
    large = [f"--env=V{number}={'x' * 30_000}" for number in range(6)]
    for flags in ["--network=other"], ["-v", "other:/data"], large:
        done = subprocess.run([SANDBOXD, "create", "--network=one", *flags], capture_output=True, text=True)
        assert "first dot" in done.stderr, done.stdout


def test_a_home_that_may_have_networks_is_not_forgotten(fleet):
    done = fleet.key_homes("forget", "a")
    assert done.returncode == 1 and "drain" in done.stderr, done.stderr
