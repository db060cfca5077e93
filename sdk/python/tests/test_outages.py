import hashlib
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import sandboxd
from harness import SLOWDOWN, eventually
from sandboxd import errors

LINES = 6_000_000 // SLOWDOWN
BREAKS = 6


def assert_every_byte_comes_once(run, break_it):
    """The Run keeps next to nothing, so each byte that is missed would be gone for good."""
    expected = "".join(f"{number}\n" for number in range(1, LINES + 1)).encode()
    received, breaks = {"stdout": bytearray(), "stderr": bytearray()}, 0
    script = f"echo once >>log; seq {LINES} >&2 & seq {LINES}; wait; read line"
    with run.stream(script, kept_output=1024, open_stdin=True, timeout=50 * SLOWDOWN**2) as call:
        for chunk in call:
            received[chunk.stream] += chunk.data
            total = sum(map(len, received.values()))
            if total > (breaks + 1) * 2 * len(expected) / (BREAKS + 1):
                breaks += 1
                # So that every buffer on the way is full.
                time.sleep(0.2)
                break_it()
            if total == 2 * len(expected):
                call.write("\n")
        assert call.wait().ok
    assert (breaks, received["stdout"] == expected, received["stderr"] == expected) == (BREAKS, True, True)
    assert run.files.read("log") == b"once\n"


def test_a_stream_returns_every_byte_once_while_the_daemon_is_killed_and_restarted(daemon, run):
    with ThreadPoolExecutor(1) as operator:
        starts = []

        def kill():
            [start.result() for start in starts]
            daemon.kill()
            starts.append(operator.submit(daemon.start))

        assert_every_byte_comes_once(run, kill)


@pytest.mark.parametrize("tell_daemon", [True, False])
def test_a_stream_returns_every_byte_once_while_its_connection_drops(wire, tell_daemon):
    with sandboxd.Client(wire.address) as client, client.create_run() as run:
        assert_every_byte_comes_once(run, lambda: wire.cut(tell_daemon))


def test_a_request_whose_answer_was_lost_is_carried_out_once(daemon, wire):
    with sandboxd.Client(wire.address) as client, ThreadPoolExecutor(1) as pool:

        def lose_answer(request, is_done):
            wire.is_deaf.set()
            answer = pool.submit(request)
            eventually(is_done)
            wire.cut()
            return answer.result()

        client.get_host()
        with lose_answer(client.create_run, daemon.run_ids) as run:
            has_run = lambda: daemon.cli("exec", run.id, "test", "-e", "log", check=False).returncode == 0  # noqa: E731
            result = lose_answer(lambda: run.exec("echo once >>log; echo done"), has_run)
            assert (result.stdout, result.replayed, run.files.read("log")) == ("done\n", False, b"once\n")
            assert daemon.run_ids() == [run.id]


def test_stdin_and_files_arrive_whole_through_restarts(daemon, run):
    data, is_done = random.Random(1).randbytes(20_000_000 // SLOWDOWN), threading.Event()

    def keep_restarting():
        for restarts in range(1, 9):
            daemon.restart()
            if is_done.wait(0.05 * restarts * SLOWDOWN):
                break

    with ThreadPoolExecutor(1) as operator:
        restarting = operator.submit(keep_restarting)
        digest = run.exec(["sha256sum"], stdin=data, timeout=600).stdout.split()[0]
        run.files.write("copy", data)
        copy = run.files.read("copy")
        is_done.set()
        restarting.result()
    assert digest == hashlib.sha256(data).hexdigest() and copy == data


def test_a_daemon_that_stays_away_is_an_error_after_the_clients_patience(daemon, run):
    with sandboxd.Client(patience=0.3) as client:
        twin = client.get_run(run.id)
        daemon.kill()
        with pytest.raises(errors.ConnectionLost):
            twin.exec("true")
        daemon.start()
    assert run.list_calls() == []


def test_an_address_that_has_never_answered_is_not_waited_for(tmp_path):
    with sandboxd.Client(tmp_path / "absent", patience=3600) as client:
        with pytest.raises(errors.ConnectionLost, match="no daemon answers at .*absent"):
            client.create_run()


def test_only_the_keys_that_the_sdk_makes_up_are_short_lived(daemon, run):
    run.exec("true")
    run.exec("true", key="mine")
    daemon.kill()
    [store] = daemon.folder.glob("state/*.db")
    with closing(sqlite3.connect(store)) as database:
        expiries = [row[0] for row in database.execute("SELECT expire_time FROM keys ORDER BY seq")]
    daemon.start()
    assert [expiry - time.time() <= 601 for expiry in expiries] == [True, True, False]
