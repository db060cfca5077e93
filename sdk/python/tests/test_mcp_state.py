"""Tests that the caller is told when an MCP server loses its state because the SDK had to restart it."""

import asyncio
from collections.abc import Callable

import pytest

import sandboxd
from harness import CHECKOUT, SLOWDOWN, Daemon
from sandboxd import errors

KIT = f"""
[mcp.kit]
command = ["python3", "/kit.py"]
mounts = ["{CHECKOUT}/tests/src/mcp/kit.py:/kit.py"]
"""


async def test_the_first_mcp_call_after_an_interrupt_says_that_state_is_lost(
    start_daemon: Callable[[str], Daemon],
) -> None:
    start_daemon(KIT)
    async with sandboxd.AsyncClient() as client, client.start_mcp("kit") as session:
        await session.call_tool("shell", {"line": "touch note"})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.call_tool("shell", {"line": "sleep 600"}), SLOWDOWN)
        await session.list_tools()
        with pytest.raises(errors.FailedPrecondition) as raised:
            await session.call_tool("shell", {"line": "ls"})
        assert raised.value.reason == "STATE_LOST"
        assert (await session.call_tool("shell", {"line": "ls"})).ok


def test_an_mcp_server_that_keeps_no_state_is_restarted_without_notice(
    start_daemon: Callable[[str], Daemon],
) -> None:
    daemon = start_daemon(KIT + "keeps_state = false")
    with sandboxd.Client() as client, client.start_mcp("kit") as session:
        assert session.call_tool("echo", {"text": "a"}).ok
        daemon.restart()
        assert session.call_tool("echo", {"text": "a"}).ok


@pytest.mark.parametrize("lists_first", [False, True])
async def test_all_mcp_calls_made_together_say_that_state_is_lost(
    start_daemon: Callable[[str], Daemon], lists_first: bool
) -> None:
    daemon = start_daemon(KIT)
    async with sandboxd.AsyncClient() as client, client.start_mcp("kit") as session:
        await session.call_tool("shell", {"line": "touch note"})
        await asyncio.to_thread(daemon.restart)
        if lists_first:
            await session.list_tools()
        calls = [session.call_tool("shell", {"line": "ls"}) for _ in range(3)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert [getattr(outcome, "reason", outcome) for outcome in outcomes] == ["STATE_LOST"] * 3
        assert (await session.call_tool("shell", {"line": "ls"})).ok
