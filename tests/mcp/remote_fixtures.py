"""The fixtures and functions that the tests of remote servers share. `conftest` loads the fixtures."""

import ctypes
import itertools
import json
import sys
from contextlib import ExitStack, closing

import pytest

from harness import CHECKOUT, SANDBOXD
from stdio_client import text

sys.path.append(str(CHECKOUT / "tests/src/mcp"))

import remote


class Remotes:
    """A daemon to whose config a test adds entries."""

    def __init__(self, daemon):
        self.daemon, self.numbers = daemon, itertools.count()
        self.config = daemon.folder / "config.toml"

    def append(self, lines):
        self.config.write_text(f"{self.config.read_text()}\n{lines}\n")
        self.daemon.cli("config", "reload")

    def replace(self, old, new):
        self.config.write_text(self.config.read_text().replace(old, new))
        self.daemon.cli("config", "reload")

    def add(self, url, keys="", ports=()):
        """Adds an entry that may also reach `ports` of the host, and returns its name."""
        name = f"remote{next(self.numbers)}"
        self.append(f"[mcp.{name}]\nurl = '{url}'\nhost_ports = {list(ports)}\n{keys}")
        return name

    def add_secret(self, value, hosts, keys=""):
        name = f"SECRET{next(self.numbers)}"
        (self.daemon.folder / name).write_text(value)
        self.append(f"[secrets.{name}]\nfile = '{self.daemon.folder / name}'\nhosts = {hosts}\n{keys}")
        return name

    def log_in(self, name, *flags, browser=remote.visit, **options):
        return remote.log_in(
            [SANDBOXD, "mcp", "login", name, *flags], browser, env=self.daemon.env, **options
        )

    def listing(self, name):
        servers = map(json.loads, self.daemon.cli("mcp", "ls", "--json").stdout.splitlines())
        return next(server for server in servers if server["name"] == name)

    def audit(self, action):
        records = map(json.loads, self.daemon.cli("audit", "--json", "--action", action).stdout.splitlines())
        return list(records)


@pytest.fixture(scope="module")
def remotes(start_shared_daemon):
    return Remotes(start_shared_daemon())


@pytest.fixture
def site():
    """A function that starts a mock of the given class, which lasts until the end of the test."""
    with ExitStack() as stack:
        yield lambda kind, *arguments: stack.enter_context(closing(kind(*arguments)))


def give_to_nobody(mock):
    """Makes a mock's later connections belong to the user nobody."""
    accept = mock.http.get_request

    def accept_as_nobody():
        # A connection belongs to the user of the thread that accepts it. This changes only that thread's.
        ctypes.CDLL(None).setfsuid(65534)
        return accept()

    mock.http.get_request = accept_as_nobody


def reason(answer):
    """Returns sandboxd's reason in a whole response or in a tool's result, or None."""
    body = answer.get("result") or answer.get("error") or answer
    return body.get("_meta", body.get("data", {})).get("sandboxd/reason")


def outcome(result):
    return reason(result) or text(result)
