"""Tests that no Run is left behind, in whatever order a program's tasks and its client end."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandboxd
from harness import Daemon, eventually

GATHER = """
import asyncio, contextlib, sandboxd

async def hold(client, ready):
    async with client.create_run():
        ready.set()
        await asyncio.Event().wait()

async def fail(ready):
    await ready.wait()
    raise KeyError("a task failed")

async def late(client, ready):
    await ready.wait()
    await hold(client, ready)

async def main():
    client, ready = sandboxd.AsyncClient(), asyncio.Event()
    async with {block}:
        await asyncio.gather(late(client, ready), hold(client, ready), hold(client, ready), fail(ready))

asyncio.run(main())
"""


def assert_no_runs(daemon):
    """Asserts that there is no Run. Creating a marker Run first gives an abandoned create time to appear."""
    with sandboxd.Client() as client, client.create_run() as marker:
        assert daemon.run_ids() == [marker.id]


@pytest.mark.parametrize("block", ["client", "contextlib.nullcontext()"])
def test_a_program_whose_gather_raises_leaves_no_run(daemon, block):
    program = subprocess.run(
        [sys.executable, "-c", GATHER.format(block=block)], capture_output=True, text=True
    )
    assert program.stderr.endswith("KeyError: 'a task failed'\n"), program.stderr
    assert_no_runs(daemon)


async def test_closing_destroys_only_the_runs_whose_block_is_open(daemon):
    client = sandboxd.AsyncClient()
    kept = await client.create_run()
    async with client.create_run(), await client.create_run():
        await client.close()
        assert daemon.run_ids() == [kept.id]
    await kept.destroy()
    assert daemon.run_ids() == []


@pytest.mark.parametrize("closes_first", [True, False])
async def test_a_forward_on_a_closing_client_leaves_no_listener(daemon: Daemon, closes_first: bool) -> None:
    client = sandboxd.AsyncClient()
    run = await client.create_run()
    steps = [client.close(), run.forward(80, local_port=7001)]
    outcomes = await asyncio.gather(*(steps if closes_first else steps[::-1]), return_exceptions=True)
    try:
        assert "the client has been closed" in map(str, outcomes)
        with pytest.raises(ConnectionRefusedError), socket.create_connection(("127.0.0.1", 7001)):
            pass
    finally:
        await run.destroy()


@pytest.mark.parametrize("key", [None, "mine"])
@pytest.mark.parametrize("cancels", [False, True])
async def test_a_run_whose_answer_is_still_on_its_way_is_destroyed(daemon, proxy, key, cancels):
    async def use():
        async with client.create_run(**({"key": key} if key else {})):
            pytest.fail("the block began")

    client = sandboxd.AsyncClient(proxy.address)
    await client.get_host()
    proxy.drop_responses.set()
    task = asyncio.create_task(use())
    await asyncio.to_thread(eventually, daemon.run_ids)
    if cancels:
        task.cancel()
    closing = asyncio.create_task(client.close())
    for _ in range(10):
        await asyncio.sleep(0)
    proxy.cut()
    await closing
    assert daemon.run_ids() == []
    with pytest.raises(asyncio.CancelledError if cancels else sandboxd.Error):
        await task


def test_a_blocking_client_that_closes_before_its_threads_leaves_no_run(daemon):
    entered, closed = threading.Event(), threading.Event()

    def hold():
        with client.create_run():
            entered.set()
            closed.wait()

    with ThreadPoolExecutor(1) as pool:
        with sandboxd.Client() as client:
            holder, late = pool.submit(hold), client.create_run()
            eventually(entered.is_set)
        left = daemon.run_ids()
        closed.set()
    assert left == [late.id]
    holder.result()
    with late:
        pass
    assert daemon.run_ids() == []


def test_ctrl_c_during_a_slow_create_leaves_no_run(daemon, proxy):
    program = f"""
import signal, sandboxd
signal.signal(signal.SIGINT, signal.default_int_handler)
client = sandboxd.Client({proxy.address!r})
print(client.get_host().caller, flush=True)
input()
client.create_run()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as harness:
        harness.stdout.readline()
        proxy.drop_responses.set()
        harness.stdin.write(b"\n")
        harness.stdin.close()
        eventually(daemon.run_ids)
        harness.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt\n" in iter(harness.stderr.readline, b"")
        proxy.cut()
    assert daemon.run_ids() == []
