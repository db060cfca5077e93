import ctypes
import fcntl
import os
import socket
import struct

import pytest

import sandboxd
from harness import Daemon, Wire

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


def pytest_configure():
    """Every test, with its daemons and frameworks, has a network of only loopback."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        raise pytest.UsageError("these tests need root; run `make test-sdk`")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def pytest_collection_modifyitems(items):
    """Each test host takes every so many."""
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
def wire(daemon):
    wire = Wire(daemon)
    yield wire
    wire.close()
