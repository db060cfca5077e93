"""The fixtures for the tests of the E2B endpoint, which drive E2B's published SDKs.

All the tests run in a network namespace with no route out. They share one daemon and two endpoints, which
run as the user `nobody` and accept the two keys in `KEYS`. Each of the first four fixtures yields an
`Endpoint`, and sets the `E2B_` variables so that the SDKs use it with Alice's key.

| Fixture | What it is |
|---|---|
| `endpoint` | The endpoint that serves plain HTTP on a loopback port. |
| `tls_endpoint` | The endpoint with `--domain`, on port 443. The SDKs and httpx trust its CA. |
| `each_endpoint` | Runs the test once with each of the two. |
| `start_endpoint` | A function that starts a plain endpoint for this test alone, with `Endpoint`'s options. |
| `sandbox` | Alice's sandbox from the default template, on the endpoint that the test names, or `endpoint`. |
| `daemon` | The shared daemon. Its Runs are removed after each test. |
| `start_daemon` | A function that starts another daemon, with lines added to its config. |
| `client` | A client of our own SDK, which is the shared daemon's admin. |
| `base_image` | The name of an image with bash, useradd and busybox, for `Template().from_image`. |

Pass `api_key=KEYS["bob"]` to an SDK's method to act as another caller. `Endpoint.restart` keeps the port.
"""

from contextlib import ExitStack, closing

import pytest
from e2b import Sandbox

import namespaces
import sandboxd
from base_image import write_base_image
from endpoint import DAEMON_CONFIG, Endpoint, Files
from harness import Daemon


def pytest_configure():
    namespaces.isolate()


@pytest.fixture(scope="session", autouse=True)
def files():
    with closing(Files()) as files:
        files.trust()
        yield files


@pytest.fixture(scope="session")
def shared_daemon():
    with closing(Daemon(DAEMON_CONFIG)) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def shared_endpoint(shared_daemon, files):
    with closing(Endpoint(shared_daemon, files)) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def shared_tls_endpoint(shared_daemon, files):
    with closing(Endpoint(shared_daemon, files, tls=True)) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def base_image(shared_daemon, files):
    write_base_image(files.folder / "small.tar")
    shared_daemon.cli("image", "import", files.folder / "small.tar", "small")
    return "small"


def remove_runs(daemon):
    if run_ids := daemon.run_ids():
        daemon.cli("rm", *run_ids, check=False)


def select(endpoint, monkeypatch):
    """Points the SDKs at `endpoint`, and returns it."""
    for name in "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_DOMAIN":
        monkeypatch.delenv(name, raising=False)
    for name, value in endpoint.env().items():
        monkeypatch.setenv(name, value)
    return endpoint


@pytest.fixture
def daemon(shared_daemon):
    yield shared_daemon
    remove_runs(shared_daemon)


@pytest.fixture
def start_daemon():
    with ExitStack() as stack:

        def start(config=""):
            daemon = stack.enter_context(closing(Daemon(DAEMON_CONFIG + config)))
            stack.callback(remove_runs, daemon)
            return daemon

        yield start


@pytest.fixture
def client(daemon):
    with sandboxd.Client(daemon.address) as client:
        yield client


@pytest.fixture
def endpoint(daemon, shared_endpoint, monkeypatch):
    return select(shared_endpoint, monkeypatch)


@pytest.fixture
def tls_endpoint(daemon, shared_tls_endpoint, monkeypatch):
    return select(shared_tls_endpoint, monkeypatch)


@pytest.fixture(params=["endpoint", "tls_endpoint"])
def each_endpoint(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start_endpoint(daemon, files, monkeypatch):
    with ExitStack() as stack:

        def start(daemon=daemon, **options):
            return select(stack.enter_context(closing(Endpoint(daemon, files, **options))), monkeypatch)

        yield start


@pytest.fixture
def sandbox(request):
    named = [name for name in ("each_endpoint", "tls_endpoint") if name in request.fixturenames]
    request.getfixturevalue(named[0] if named else "endpoint")
    return Sandbox.create()
