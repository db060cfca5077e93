"""Tests of a daemon that stops answering but keeps its connections open, and of calls that only seem hung."""

import asyncio
import subprocess
import sys
import time

import sandboxd
from authority import Authority
from harness import SLOWDOWN
from sandboxd import errors
from sandboxd._aio.watchdog import MIN_PROBE_TIMEOUT_SECONDS, PROBE_INTERVAL_SECONDS

# A client with little patience has given up on a local daemon after this long.
GIVE_UP_SECONDS = PROBE_INTERVAL_SECONDS + MIN_PROBE_TIMEOUT_SECONDS
# This is more than a socket's buffer holds, so a write of it blocks.
LARGE = bytes(8 << 20)
WAIT_FOR_GO = "echo once >>log; until [ -e go ]; do sleep 0.1; done; echo done"


async def assert_every_request_gives_up(daemon, connect):
    async with connect() as observer, observer.create_run() as observed:
        client, newcomer = connect(patience=1), connect(patience=3600)
        run = await client.get_run(observed.id)
        await run.files.write("file", "old")
        call = await run.stream(WAIT_FOR_GO, open_stdin=True, timeout="30m")
        with daemon.frozen():
            requests = [
                newcomer.get_host(),
                call.wait(),
                call.write(LARGE),
                run.refresh(),
                run.exec("echo late >>late"),
                run.snapshot("unsent"),
                run.files.read("file"),
                run.files.write("file", LARGE),
                client.list_runs(),
            ]
            async with asyncio.timeout(120 * SLOWDOWN), client, newcomer:
                outcomes = await asyncio.gather(*requests, return_exceptions=True)
        for outcome in outcomes:
            assert isinstance(outcome, errors.ConnectionLost), outcomes
            assert "hung" in str(outcome) and client._connection.endpoint.address in str(outcome)

        await observed.files.write("go", "")
        assert (await (await observed.get_call(call.id)).wait()).stdout == "done\n"
        assert (await observed.exec("cat log file")).stdout == "once\nold"
        assert (await observed.exec("cat late")).stdout in ("", "late\n")


async def test_every_kind_of_request_gives_up_on_a_local_daemon_that_hangs(daemon):
    await assert_every_request_gives_up(daemon, sandboxd.AsyncClient)


async def test_every_kind_of_request_gives_up_on_a_remote_daemon_that_hangs(start_daemon, tmp_path):
    identity = Authority(tmp_path, ["127.0.0.1"]).certify("alice")
    daemon = start_daemon(f"""
        [remote]
        listen = "127.0.0.1:7443"
        certificate = "{tmp_path}/server.pem"
        key = "{tmp_path}/server.key"
        client_ca = "{tmp_path}/ca.pem"
        """)

    def connect(**options):
        return sandboxd.AsyncClient(
            "https://127.0.0.1:7443", ca_file=tmp_path / "ca.pem", **identity, **options
        )

    await assert_every_request_gives_up(daemon, connect)


def test_a_blocking_program_gives_up_on_its_cleanup_too_and_exits(daemon, run):
    program = f"""if True:
        import sandboxd
        with sandboxd.Client(patience="1s") as client, client.get_run({run.id!r}) as run:
            run.files.write("file", "")
            print(flush=True)
            input()
            run.files.write("file", bytes({len(LARGE)}))
        """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as process:
        process.stdout.readline()
        with daemon.frozen():
            _, stderr = process.communicate("\n", timeout=120 * SLOWDOWN)
    assert process.returncode == 1 and "cannot clean up" in stderr, stderr
    assert f"ConnectionLost: the daemon at {daemon.address} has not answered for 10 s" in stderr


async def test_a_hang_that_is_shorter_than_the_clients_patience_ends_no_request(daemon):
    async with sandboxd.AsyncClient(patience="1h") as client, client.create_run() as run:
        call = await run.stream(WAIT_FOR_GO, timeout="30m")
        with daemon.frozen():
            requests = asyncio.gather(call.wait(), run.files.write("go", LARGE))
            await asyncio.sleep(GIVE_UP_SECONDS + 2)
        assert (await requests)[0].stdout == "done\n"
        assert await run.files.read("log") == b"once\n"


async def test_a_silent_call_and_a_blocked_event_loop_are_not_taken_for_a_hang(daemon):
    async with sandboxd.AsyncClient(patience=0) as client, client.create_run() as run:
        result = asyncio.create_task(run.exec(WAIT_FOR_GO, timeout="30m"))
        await asyncio.sleep(GIVE_UP_SECONDS + 2)
        with daemon.frozen():
            # This leaves a probe unanswered while the loop is blocked.
            await asyncio.sleep(PROBE_INTERVAL_SECONDS + 1)
        time.sleep(MIN_PROBE_TIMEOUT_SECONDS)
        await run.files.write("go", "")
        assert ((await result).stdout, await run.files.read("log")) == ("done\n", b"once\n")
