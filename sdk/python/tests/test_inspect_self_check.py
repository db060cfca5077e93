"""Runs Inspect's own checks of a sandbox provider, unchanged."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from harness import Daemon
from sandboxd.inspect_ai import SandboxdEnvironment


@pytest.fixture(scope="module")
def shared_daemon():
    daemon = Daemon()
    yield daemon
    daemon.close()


@pytest.fixture
async def sandbox_env(shared_daemon, monkeypatch):
    monkeypatch.setenv("SANDBOXD_ADDRESS", shared_daemon.address)
    environments = await SandboxdEnvironment.sample_init("self_check", None, {})
    yield environments["default"]
    await SandboxdEnvironment.sample_cleanup("self_check", None, environments, False)
