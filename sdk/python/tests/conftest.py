"""The fixtures of the SDK's tests. The tests in tests/deploy use them too."""

import ctypes
import fcntl
import os
import shutil
import socket
import struct

import pytest

import sandboxd
from harness import Daemon, FaultyProxy

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


def pytest_configure():
    """Moves the tests, and all that they start, into a network namespace that has only loopback."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        raise pytest.UsageError("these tests need root; run `make test-sdk`")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def pytest_collection_modifyitems(items):
    """Splits the tests among several test hosts.

    With SANDBOXD_TEST_SHARE=K/N, every Nth test runs, from the Kth.
    """
    first, count = map(int, os.environ.get("SANDBOXD_TEST_SHARE", "1/1").split("/"))
    items[:] = items[first - 1 :: count]


@pytest.fixture
def start_daemon(monkeypatch):
    daemons = []

    def start(config=""):
        daemons.append(Daemon(config))
        monkeypatch.setenv("SANDBOXD_ADDRESS", daemons[-1].address)
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.close()


@pytest.fixture
def start_with_image(start_daemon, tmp_path_factory):
    """Returns a function that starts a daemon with the image example.com/tiny:1, which has only busybox."""
    root = tmp_path_factory.mktemp("root")
    root.chmod(0o755)
    (root / "bin").mkdir()
    shutil.copy("/bin/busybox", root / "bin")
    for program in "sh cat httpd id nc sleep stat tail uname wget".split():
        (root / "bin" / program).symlink_to("busybox")

    def start(config=""):
        daemon = start_daemon(config)
        daemon.cli("image", "import", str(root), "example.com/tiny:1")
        return daemon

    return start


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def client(daemon):
    with sandboxd.Client() as client:
        yield client


@pytest.fixture
def run(client):
    with client.create_run() as run:
        yield run


@pytest.fixture
def proxy(daemon):
    proxy = FaultyProxy(daemon)
    yield proxy
    proxy.close()
