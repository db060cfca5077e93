"""Tests of `sandboxd mcp serve` when the daemon restarts, or when the server itself is killed."""

import asyncio
import json
import subprocess
from contextlib import asynccontextmanager

import anyio
import mcp

from harness import SANDBOXD, SLOWDOWN, eventually

WAIT_FOR_GO = "echo before; echo once >>log; until [ -e go ]; do sleep 0.1; done; echo after"


@asynccontextmanager
async def serve(daemon):
    """Yields a client of a new `mcp serve`, and the id of its Run."""
    server = mcp.StdioServerParameters(command=SANDBOXD, args=["mcp", "serve"], env=daemon.env)
    async with mcp.Client(server) as client:
        (run_id,) = daemon.run_ids()
        yield client, run_id
    eventually(lambda: not daemon.run_ids())


def restart_once_started(daemon, run_id):
    eventually(lambda: daemon.cli("exec", run_id, "test", "-s", "log", check=False).returncode == 0)
    daemon.restart()


async def test_a_command_runs_once_and_gives_its_result_through_a_restart(daemon):
    async with serve(daemon) as (client, run_id):
        arguments = {"command": WAIT_FOR_GO, "timeout_seconds": 60 * SLOWDOWN}
        answer = asyncio.create_task(client.call_tool("run_command", arguments))
        await asyncio.to_thread(restart_once_started, daemon, run_id)
        daemon.cli("exec", run_id, "touch", "go")
        result = await answer
        assert not result.is_error, result
        assert result.content[0].text == "before\nafter\n[The command exited with status 0.]\n"
        assert daemon.cli("exec", run_id, "cat", "log").stdout == "once\n"


async def test_a_request_that_is_canceled_after_a_restart_kills_its_command(daemon):
    def endings():
        return [call["ending"] for call in json.loads(daemon.cli("inspect", run_id).stdout)["calls"]]

    async with serve(daemon) as (client, run_id):
        arguments = {"command": WAIT_FOR_GO, "timeout_seconds": 60 * SLOWDOWN}
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "run_command", arguments)
            await asyncio.to_thread(restart_once_started, daemon, run_id)
            group.cancel_scope.cancel()
        await asyncio.to_thread(eventually, lambda: "canceled" in endings())


def test_a_killed_server_leaves_no_run(daemon):
    command = [SANDBOXD, "mcp", "serve", "--ttl=1h"]
    with subprocess.Popen(command, env=daemon.env, stdin=subprocess.PIPE) as server:
        eventually(daemon.run_ids)
        server.kill()
    eventually(lambda: not daemon.run_ids())
