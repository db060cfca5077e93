"""Tests of what Ctrl-C and the cancellation of a task do to calls and Runs."""

import asyncio
import signal
import subprocess
import sys
from contextlib import suppress

import anyio
import pytest

import sandboxd
from harness import eventually
from sandboxd import v1

SLEEPER = "setsid sleep 600 & touch begun; sleep 600"


def has_begun(run):
    return any(entry.name == "begun" for entry in run.files.list_dir())


def assert_canceled(run):
    """Checks without waiting, because an interrupt is raised only after the command's processes are gone."""
    assert run.list_calls()[0].result.ending == v1.ENDING_CANCELED
    assert run.exec(["pgrep", "sleep"]).exit_code == 1


def test_ctrl_c_cancels_the_call(daemon, run):
    program = f"import sandboxd; sandboxd.Client().get_run({run.id!r}).exec({SLEEPER!r}, timeout=600)"
    default = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with subprocess.Popen([sys.executable, "-c", f"{default}; {program}"], stderr=subprocess.PIPE) as harness:
        eventually(lambda: has_begun(run))
        harness.send_signal(signal.SIGINT)
        assert harness.stderr.read().endswith(b"KeyboardInterrupt\n")
    assert_canceled(run)


async def test_a_canceled_task_cancels_the_call(run):
    async with sandboxd.AsyncClient() as client:
        task = asyncio.create_task((await client.get_run(run.id)).exec(SLEEPER, timeout=600))
        await asyncio.to_thread(eventually, lambda: has_begun(run))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert_canceled(run)


async def test_a_canceled_anyio_scope_cancels_the_call(run):
    async with sandboxd.AsyncClient() as client:
        async with anyio.create_task_group() as group:
            group.start_soon((await client.get_run(run.id)).exec, SLEEPER)
            await asyncio.to_thread(eventually, lambda: has_begun(run))
            group.cancel_scope.cancel()
        assert_canceled(run)


async def test_a_cancel_at_any_moment_leaves_no_run_and_no_call(daemon, run):
    async def create():
        async with client.create_run():
            await asyncio.Event().wait()

    async with sandboxd.AsyncClient() as client:
        async_run = await client.get_run(run.id)
        for delay in [0, 0.0003, 0.001, 0.003, 0.01, 0.03]:
            for work in create(), async_run.exec("sleep 600"):
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await work
        await asyncio.to_thread(eventually, lambda: daemon.run_ids() == [run.id])
        await asyncio.to_thread(eventually, lambda: all(call.HasField("result") for call in run.list_calls()))
    assert {call.result.ending for call in run.list_calls()} == {v1.ENDING_CANCELED}


async def test_giving_up_on_a_detached_call_leaves_it_running(run):
    async with sandboxd.AsyncClient() as client:
        call = await (await client.get_run(run.id)).start("read line; echo $line", open_stdin=True)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call.wait(), 0.1)
        await call.write("still here\n")
        assert (await call.wait()).stdout == "still here\n"


async def test_closing_the_client_during_a_wait_raises_an_error_and_not_a_cancellation(run):
    client = sandboxd.AsyncClient()
    call = await (await client.get_run(run.id)).start("sleep 600")
    waiting = asyncio.create_task(call.wait())
    await asyncio.sleep(0.1)
    await client.close()
    with pytest.raises(sandboxd.Error, match="closed"):
        await waiting
