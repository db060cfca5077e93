"""Tests of how the SDK recovers from broken connections and from restarts of the daemon."""

import asyncio
import hashlib
import math
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import sandboxd
from harness import SLOWDOWN, eventually
from sandboxd import errors, v1

LINES = 6_000_000 // SLOWDOWN
BREAKS = 6


def assert_every_byte_comes_once(run, interrupt):
    """Streams output while calling `interrupt` repeatedly. The Run keeps little, so a missed byte is lost."""
    expected = "".join(f"{number}\n" for number in range(1, LINES + 1)).encode()
    received, breaks = {"stdout": bytearray(), "stderr": bytearray()}, 0
    script = f"echo once >>log; seq {LINES} >&2 & seq {LINES}; wait; read line"
    with run.stream(script, kept_output=1024, open_stdin=True, timeout=50 * SLOWDOWN**2) as call:
        for chunk in call:
            received[chunk.stream] += chunk.data
            total = sum(map(len, received.values()))
            if total > (breaks + 1) * 2 * len(expected) / (BREAKS + 1):
                breaks += 1
                # Pause, so that every buffer between the command and this reader is full.
                time.sleep(0.2)
                interrupt()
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


@pytest.mark.parametrize("notify_daemon", [True, False])
def test_a_stream_returns_every_byte_once_while_its_connection_drops(proxy, notify_daemon):
    with sandboxd.Client(proxy.address) as client, client.create_run() as run:
        assert_every_byte_comes_once(run, lambda: proxy.cut(notify_daemon))


def test_a_request_whose_answer_was_lost_is_carried_out_once(daemon, proxy):
    with sandboxd.Client(proxy.address) as client, ThreadPoolExecutor(1) as pool:

        def lose_answer(request, is_done):
            proxy.drop_responses.set()
            answer = pool.submit(request)
            eventually(is_done)
            proxy.cut()
            return answer.result()

        client.get_host()
        with lose_answer(client.create_run, daemon.run_ids) as run:
            has_run = lambda: daemon.cli("exec", run.id, "test", "-e", "log", check=False).returncode == 0  # noqa: E731
            result = lose_answer(lambda: run.exec("echo once >>log; echo done"), has_run)
            assert (result.stdout, result.replayed, run.files.read("log")) == ("done\n", False, b"once\n")
            assert daemon.run_ids() == [run.id]


def test_stdin_and_files_arrive_whole_though_each_is_cut_in_the_middle(proxy):
    data = random.Random(1).randbytes(8 << 20)

    def cut_halfway(transfer, *arguments, **options):
        proxy.bytes_until_cut = len(data) // 2
        outcome = transfer(*arguments, **options)
        assert proxy.bytes_until_cut == math.inf
        return outcome

    with sandboxd.Client(proxy.address) as client, client.create_run() as run:
        digest = cut_halfway(run.exec, ["sha256sum"], stdin=data, timeout=600).stdout.split()[0]
        cut_halfway(run.files.write, "copy", data)
        assert digest == hashlib.sha256(data).hexdigest() and cut_halfway(run.files.read, "copy") == data


def test_a_harness_that_has_crashed_resumes_its_running_call(run):
    """The repeat must finish in less than the 60 s for which a call waits for a reader that has died."""
    script = "touch begun; until [ -e go ]; do sleep 0.1; done; head -c 3000000 /dev/zero"
    options = {"key": "k", "timeout": 40 * SLOWDOWN}
    program = f"import sandboxd; sandboxd.Client().get_run({run.id!r}).exec({script!r}, **{options})"
    with subprocess.Popen([sys.executable, "-c", program]) as harness:
        eventually(run.files.list_dir)
        harness.kill()
    run.files.write("go", "")
    result = run.exec(script, **options)
    assert (result.ok, result.replayed, len(result.stdout)) == (True, True, 3000000)


async def test_a_cancel_undoes_what_may_have_arrived_and_sends_nothing_else(daemon, proxy, run):
    async with sandboxd.AsyncClient(proxy.address) as client:
        same_run = await client.get_run(run.id)
        proxy.drop_responses.set()
        unanswered = asyncio.create_task(same_run.start("sleep 600"))
        await asyncio.to_thread(eventually, run.list_calls)
        unanswered.cancel()
        proxy.cut()
        await asyncio.wait([unanswered])
        await asyncio.to_thread(eventually, lambda: run.list_calls()[0].result.ending == v1.ENDING_CANCELED)

    async with sandboxd.AsyncClient() as client:
        same_run = await client.get_run(run.id)
        daemon.kill()
        for request in same_run.refresh, lambda: same_run.exec("true"):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(request(), 0.5)
        daemon.start()
        await same_run.exec("false")
        assert [call.argv[-1] for call in await same_run.list_calls()] == ["sleep 600", "false"]


def test_a_daemon_that_stays_away_is_an_error_after_the_clients_patience(daemon, run):
    with sandboxd.Client(patience=0.3) as client:
        same_run = client.get_run(run.id)
        daemon.kill()
        with pytest.raises(errors.ConnectionLost):
            same_run.exec("true")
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
