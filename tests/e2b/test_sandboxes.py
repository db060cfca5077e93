"""Tests of the life of a sandbox: creating, listing, timeouts, pauses, snapshots and network settings."""

from datetime import datetime, timedelta, timezone

import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState

from harness import eventually


def listed(**query):
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(**query)).next_items()]


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(timezone.utc)).total_seconds()


def test_a_sandbox_is_a_run_with_the_user_and_the_settings_that_were_asked_for(each_endpoint, client):
    sandbox = Sandbox.create(envs={"GREETING": "hello"}, cpu_count=2, memory_mb=256)
    assert sandbox.commands.run("echo $GREETING $(whoami) $PWD").stdout == "hello user /home/user\n"
    info = Sandbox.connect(sandbox.sandbox_id).get_info()
    assert (info.cpu_count, info.memory_mb, info.template_id) == (2, 256, "base")
    assert [run.id for run in client.list_runs()] == [sandbox.sandbox_id]

    [sample] = sandbox.get_metrics()
    assert sample.mem_total == 256 << 20 and 0 < sample.mem_used < sample.mem_total
    assert sandbox.get_metrics(end=datetime.now() - timedelta(hours=1)) == []

    assert sandbox.kill() and not sandbox.is_running() and not sandbox.kill()
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()


def test_a_listing_is_filtered_by_any_metadata_and_has_pages(endpoint):
    odd = {"a key & more=": "50% + é\n" * 100}
    first, second, third = (
        Sandbox.create(metadata=metadata).sandbox_id for metadata in ({"n": "1"}, odd, {"n": "1"})
    )
    assert listed(metadata=odd) == [second] and Sandbox.get_info(second).metadata == odd
    assert listed(metadata={"n": "1"}) == [third, first]
    assert listed(template="other") == []

    pages = Sandbox.list(limit=2)
    assert [info.sandbox_id for info in pages.next_items()] == [third, second]
    Sandbox.kill(second)
    assert [info.sandbox_id for info in pages.next_items()] == [first] and not pages.has_next
    with pytest.raises(SandboxException, match="metadata is too large"):
        Sandbox.create(metadata={"big": "x" * 20_000})


def test_connecting_only_lengthens_the_timeout_and_a_sandbox_ends_at_it(endpoint):
    sandbox = Sandbox.create(timeout=1000)
    sandbox.connect(timeout=10)
    assert 500 < seconds_left(sandbox) <= 1000
    sandbox.connect(timeout=2000)
    assert 1500 < seconds_left(sandbox) <= 2000
    sandbox.set_timeout(0)
    eventually(lambda: not sandbox.is_running())
    assert listed() == []


def test_a_paused_sandbox_keeps_its_processes(sandbox):
    process = sandbox.commands.run("sleep 600", background=True)
    assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
    assert listed(state=[SandboxState.PAUSED]) == [sandbox.sandbox_id]
    assert listed(state=[SandboxState.RUNNING]) == []
    sandbox.connect(timeout=1000)
    assert sandbox.commands.run(f"kill -0 {process.pid}").exit_code == 0
    assert 500 < seconds_left(sandbox) <= 1000


def test_a_sandbox_can_pause_at_its_timeout_and_resume_on_a_request(endpoint, daemon):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("note", "kept")
    sandbox.set_timeout(0)
    eventually(lambda: not sandbox.is_running())
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert sandbox.files.read("note") == "kept"

    # A request does not undo an operator's pause.
    sandbox.set_timeout(600)
    daemon.cli("pause", sandbox.sandbox_id)
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    assert endpoint.request(sandbox.get_host(8000), headers=token).status_code == 502
    assert sandbox.get_info().state == SandboxState.PAUSED


def test_snapshots_and_forks_have_the_files_of_their_moment(endpoint):
    sandbox = Sandbox.create(metadata={"of": "the original " * 50}, network={"allow_out": ["a.example.com"]})
    for text in "first", "second":
        sandbox.files.write("note", text)
        snapshot = sandbox.create_snapshot(name="Saved")
    sandbox.files.write("note", "third")
    assert [info.snapshot_id for info in sandbox.list_snapshots().next_items()] == [snapshot.snapshot_id]

    copy = Sandbox.create("saved", metadata={"of": "the copy"})
    assert (copy.files.read("note"), copy.get_info().metadata) == ("second", {"of": "the copy"})
    for fork in sandbox.fork(count=2):
        assert (fork.files.read("note"), fork.get_info().network["allow_out"]) == ("third", ["a.example.com"])
    assert Sandbox.delete_snapshot("saved") and not Sandbox.delete_snapshot("saved")
    assert endpoint.daemon.cli("snapshot", "ls").stdout.count("e2b") == 0


def test_network_options_become_the_rules_of_the_run(start_daemon, start_endpoint):
    endpoint = start_endpoint(start_daemon('profiles.default.allow = ["example.org"]'))
    assert "which for `default` is example.org" in endpoint.log()

    def rules(sandbox):
        return sorted(sandbox.get_info().network["allow_out"])

    assert rules(Sandbox.create(allow_internet_access=False)) == []
    sandbox = Sandbox.create(network={"allow_out": ["a.example.com"]}, allow_internet_access=True)
    assert rules(sandbox) == ["a.example.com", "example.org"]
    sandbox.update_network({"allow_out": ["b.example.com"], "deny_out": [ALL_TRAFFIC]})
    assert rules(sandbox) == ["b.example.com"]
    with pytest.raises(SandboxException, match="403.*example.net"):
        sandbox.update_network({"allow_out": ["example.net"]})
    with pytest.raises(SandboxException, match="501.*denying a part"):
        sandbox.update_network({"deny_out": ["192.0.2.1"]})
    assert rules(sandbox) == ["b.example.com"]
    sandbox.update_network({})
    assert rules(sandbox) == ["example.org"]


def test_a_network_update_is_refused_if_it_would_change_the_ports(endpoint):
    path = f"/sandboxes/{Sandbox.create(network={'allow_public_traffic': True}).sandbox_id}/network"
    for body, status in [
        ({"allowPublicTraffic": False}, 501),
        ({"exposeLocalhostPorts": False}, 501),
        ({"maskRequestHost": "example.com"}, 501),
        ({"allowPublicTraffic": True}, 204),
    ]:
        assert endpoint.http().put(path, json=body).status_code == status, body


def test_what_cannot_be_honoured_is_refused_by_name(sandbox):
    for options, cause in [
        ({"volume_mounts": {"/data": "volume"}}, "volumeMounts"),
        ({"network": {"dns_servers": ["192.0.2.1"]}}, "dnsServers"),
        ({"lifecycle": {"on_timeout": {"action": "pause", "mode": "filesystem"}}}, "memory"),
        ({"template": "absent"}, "template 'absent' not found"),
    ]:
        with pytest.raises(SandboxException, match=cause):
            Sandbox.create(**options)
    with pytest.raises(SandboxException, match="does not support PUT .*paused-retention"):
        sandbox.set_paused_retention(60)
    assert listed() == [sandbox.sandbox_id]


def test_a_generated_key_and_its_tokens_outlive_a_restart(start_endpoint):
    endpoint = start_endpoint(key_file=None)
    key, sandbox = endpoint.printed["E2B_API_KEY"], Sandbox.create(idempotency_key="once")
    sandbox.files.write("note", "kept")
    url = sandbox.download_url("note")
    endpoint.restart()
    assert endpoint.printed["E2B_API_KEY"] == key
    assert endpoint.http(None).get(url).text == sandbox.files.read("note") == "kept"
    assert Sandbox.create(idempotency_key="once").sandbox_id == sandbox.sandbox_id
