"""Tests that the helpers of a remote server are capped and charged as a Run is."""

import json
import time
from pathlib import Path

import pytest

from harness import eventually
from remote_fixtures import Remotes, outcome, reason, remote


@pytest.fixture
def server(site):
    return site(remote.RemoteServer)


def helper_cgroups(daemon):
    """Returns the folders of the helpers' cgroups, in every cgroup tree."""
    record = json.loads((daemon.folder / "state/cgroups.json").read_text())
    roots = {record["unified"], *record["legacy"].values()}
    return [folder for root in roots for folder in Path(root).glob("helper-*")]


def test_a_helper_is_in_a_capped_cgroup_that_never_outlives_it(start_daemon, connect, server):
    own = Remotes(start_daemon())
    name = own.add(server.url, "cpus = 0.5")

    def open_session():
        client = connect(own.daemon, "mcp", "run", name)
        client.initialize()
        return client, helper_cgroups(own.daemon)

    client, folders = open_session()
    caps = [folder / file for folder in folders for file in ("cpu.max", "cpu.cfs_quota_us")]
    assert [cap.read_text().split()[0] for cap in caps if cap.exists()] == ["50000"]
    assert all(len((folder / "cgroup.procs").read_text().split()) == 1 for folder in folders)
    assert client.close() == 0
    eventually(lambda: helper_cgroups(own.daemon) == [])

    _, folders = open_session()
    own.daemon.restart()
    assert not any(folder.exists() for folder in folders)
    open_session()
    own.daemon.process.terminate()
    assert (own.daemon.process.wait(60), helper_cgroups(own.daemon)) == (0, [])


def test_a_helper_counts_against_the_hosts_capacity(start_daemon, connect, server):
    own = Remotes(start_daemon("capacity.max_runs = 1"))
    client = connect(own.daemon, "mcp", "run", name := own.add(server.url))
    client.initialize()
    assert "capacity.max_runs" in own.daemon.cli("mcp", "run", name, check=False).stderr
    assert client.close() == 0
    eventually(lambda: own.daemon.cli("mcp", "run", name, check=False).returncode == 0)


def test_a_server_that_keeps_its_helper_busy_spends_the_cpu_budget(start_daemon, connect, server):
    def flood(request):
        request.start_stream()
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            request.wfile.write(b"id:1\n\n" * 1000)

    own, server.on_get = Remotes(start_daemon("limits.per_run.cpu = '1s'")), flood
    client = connect(own.daemon, "mcp", "run", own.add(server.url))
    client.initialize()
    [ended] = eventually(lambda: own.audit("end_run"))
    assert ended["detail"]["cpu_ms"] >= 1000
    assert reason(client.call("echo")) == "BUDGET_SPENT"


def test_a_call_that_the_server_refuses_counts_against_the_budget(start_daemon, connect, server):
    server.tools["echo"] = lambda request: request.reply(429)
    own = Remotes(start_daemon("limits.per_run.calls = 2"))
    client = connect(own.daemon, "mcp", "run", own.add(server.url))
    client.initialize()
    assert [outcome(client.call("echo")) for _ in range(3)] == ["SERVER_FAILED"] * 2 + ["BUDGET_SPENT"]


def test_the_transfer_cap_and_the_tenants_quota_apply(start_daemon, connect, server):
    own = Remotes(start_daemon("limits.runs = 1"))
    client = connect(own.daemon, "mcp", "run", name := own.add(server.url, "transfer = '1M'"))
    client.initialize()
    assert "may have 1 live Runs" in own.daemon.cli("mcp", "run", name, check=False).stderr
    assert reason(client.call("echo", {"text": "x" * 600_000})) == "LOST"
    assert "has transferred the 1MiB" in json.dumps(client.call("echo"))
