"""The fixtures for the tests of MCP servers, remote servers and the gateway.

All the tests run in a network namespace that has only loopback, where every name under example.com resolves
to 127.0.0.1. The daemon is `harness.Daemon`, which has `cli`, `kill`, `start`, `restart` and `log`.

| Fixture | What it is |
|---|---|
| `start_daemon` | A function that starts a daemon for this test, with lines added to its config. |
| `start_shared_daemon` | The same, for a daemon that lasts until the end of the module. |
| `connect` | A function that runs `sandboxd ARGUMENTS` against a daemon, and returns its `StdioClient`. |
| `folder` | An empty folder that every user can read, and that a Run can mount. |
"""

import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("sdk/python/tests", "tests/e2b")]

import namespaces
from harness import SANDBOXD, Daemon
from stdio_client import StdioClient

pytest_plugins = ["gateway_fixtures", "remote_fixtures"]


def pytest_configure():
    namespaces.isolate("example.com")


def remove_runs(daemon):
    if daemon.process.poll() is None and (run_ids := daemon.run_ids()):
        daemon.cli("rm", *run_ids, check=False)


def daemon_starter():
    with ExitStack() as stack:

        def start(config=""):
            daemon = stack.enter_context(closing(Daemon(config)))
            stack.callback(remove_runs, daemon)
            return daemon

        yield start


start_daemon = pytest.fixture(daemon_starter, name="start_daemon")
start_shared_daemon = pytest.fixture(daemon_starter, name="start_shared_daemon", scope="module")


@pytest.fixture
def connect(start_daemon):
    """This fixture depends on `start_daemon` so that its clients are closed before their daemon is."""
    with ExitStack() as stack:

        def start(daemon, *arguments, env=None, **options):
            client = StdioClient([SANDBOXD, *arguments], env={**daemon.env, **(env or {})}, **options)
            return stack.enter_context(closing(client))

        yield start


@pytest.fixture
def folder():
    path = Path(tempfile.mkdtemp(prefix="sandboxd-test-", dir="/var/tmp"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)
