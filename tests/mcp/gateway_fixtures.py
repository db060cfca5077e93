"""The fixtures for the tests of the gateway. `conftest` loads them.

| Fixture | What it is |
|---|---|
| `gateway_daemon` | The module's daemon. It has an entry for each mode of `gateway_server.py`. |
| `gateway` | The module's `Gateway`. |
| `start_gateway` | A function that starts a `Gateway` for this test, with more arguments. |
| `user` | A subject that no other test has, and that therefore has servers of its own. |
"""

import uuid
from contextlib import ExitStack, closing

import pytest

from gateway_process import DAEMON_CONFIG, Gateway, Installation


@pytest.fixture(scope="session")
def gateway_installation():
    with closing(Installation()) as installation:
        yield installation


@pytest.fixture(scope="module")
def gateway_daemon(start_shared_daemon):
    return start_shared_daemon(DAEMON_CONFIG)


@pytest.fixture(scope="module")
def gateway(gateway_installation, gateway_daemon):
    with closing(Gateway(gateway_installation, gateway_daemon)) as gateway:
        yield gateway


@pytest.fixture
def start_gateway(gateway_installation, gateway_daemon, start_daemon):
    """This fixture depends on `start_daemon` so that its gateways are closed before such a daemon is."""
    with ExitStack() as stack:

        def start(*arguments, daemon=gateway_daemon, **options):
            return stack.enter_context(closing(Gateway(gateway_installation, daemon, *arguments, **options)))

        yield start


@pytest.fixture
def user():
    return uuid.uuid4().hex
