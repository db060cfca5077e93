"""Tests of the options for private networks, volumes and a Run's settings, and of a call's pid and labels."""

import math

import pytest

from harness import BACKEND, eventually
from sandboxd import Client, Tmpfs, Volume, v1

FETCH = "import sys, urllib.request as r; print(r.urlopen(f'http://{sys.argv[1]}:8000/page').read().decode())"


def test_a_copy_of_a_snapshot_reaches_a_member_of_its_network_by_an_alias(client, run):
    run.snapshot("saved")
    with (
        client.create_run(networks={"back": ["web"]}) as server,
        client.create_run(snapshot="saved", networks="back") as visitor,
    ):
        server.files.write("page", "hello")
        server.start(["python3", "-m", "http.server"])
        [membership] = server.info.networks
        assert (membership.name, membership.aliases) == ("back", ["web"])
        for host in "web", membership.address:
            assert (
                eventually(lambda host=host: visitor.exec(["python3", "-c", FETCH, host]).stdout) == "hello\n"
            )
        assert not run.exec(["python3", "-c", FETCH, "web"]).ok
    client.delete_snapshot("saved")


def test_a_runs_settings_apply_to_its_commands(client):
    with client.create_run(
        hostname="box",
        extra_hosts={"db.example.com": "192.0.2.7"},
        tmpfs=["/scratch", Tmpfs("/small", size="1M", mode=0o755)],
        ulimits={"nofile": (100, 200), "fsize": 1 << 20},
    ) as run:
        script = "uname -n; getent hosts db.example.com; stat -fc %T /scratch; stat -c %a /small"
        script += (
            "; df -k --output=size /small; ulimit -Sn; ulimit -Hn; prlimit --fsize --raw --noheadings -o HARD"
        )
        expected = "box 192.0.2.7 db.example.com tmpfs 755 1K-blocks 1024 100 200 1048576"
        assert run.exec(script).check().stdout.split() == expected.split()


@pytest.mark.skipif(BACKEND != "jail", reason="a microVM has no volumes")
def test_two_runs_share_a_volume(client):
    with (
        client.create_run(volumes=[Volume("data", "/out", size="64M")]) as writer,
        client.create_run(volumes=[Volume("data", "/in", read_only=True, size="64M")]) as reader,
    ):
        writer.exec("echo hello >/out/file").check()
        result = reader.exec("cat /in/file; touch /in/other")
        assert result.stdout == "hello\n" and "Read-only file system" in result.stderr


def test_a_deadline_can_be_stopped(client, run):
    run.pause(stop_deadline=True)
    assert run.info.HasField("remaining_ttl")
    run.resume()
    assert not run.info.HasField("remaining_ttl")
    with client.create_run(pause_at_deadline=True) as idle:
        idle.extend(1)
        eventually(lambda: idle.refresh().state == v1.RUN_STATE_PAUSED)


def test_an_infinite_timeout_lifts_the_profiles(start_daemon):
    start_daemon("profiles.default.timeout = '100ms'")
    with Client() as client, client.create_run() as run:
        assert run.exec("sleep 3000").ending == "timed_out"
        assert run.exec("sleep 0.3", timeout=math.inf).ok


def test_a_call_has_its_pid_and_labels(run):
    with run.stream("echo $$") as call:
        assert call.wait().stdout == f"{call.pid}\n"
    server = run.start(["sleep", "3000"], labels={"role": "server"})
    assert run.exec(["cat", f"/proc/{server.pid}/comm"]).stdout == "sleep\n"
    assert [call.id for call in run.list_calls(running_only=True)] == [server.id]
    again = run.get_call(server.id)
    assert (again.pid, again.labels) == (server.pid, {"role": "server"})
    assert run.start(["no-such-program"]).pid is None
