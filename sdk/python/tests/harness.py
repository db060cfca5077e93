"""Starts a real daemon for a test. It reads the same environment variables as the Rust suites."""

import math
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
SANDBOXD = os.environ.get("SANDBOXD_BIN", str(CHECKOUT / "target/debug/sandboxd"))
BACKEND = os.environ.get("SANDBOXD_TEST_BACKEND", "jail")
SLOWDOWN = int(os.environ.get("SANDBOXD_TEST_SLOWDOWN", 1))
GUEST = os.environ.get("SANDBOXD_TEST_GUEST", "/nonexistent")
EVALS = Path(os.environ.get("SANDBOXD_TEST_EVALS", CHECKOUT / "target/python/evals"))

BASE_CONFIG = f"""
image_dir = "{GUEST}/images"
microvm.kernel = "{GUEST}/vmlinux"
microvm.initramfs = "{GUEST}/initramfs"
microvm.template_dir = "/var/tmp/sandboxd-test-templates"
microvm.max_templates = 100
microvm.boot_timeout = {30 * SLOWDOWN}
profiles.default.backend = "{BACKEND}"
"""
# The config of an MCP server for tests.
KIT = (
    f"mcp.kit = {{ command = ['python3', '/kit.py'], mounts = ['{CHECKOUT}/tests/src/mcp/kit.py:/kit.py'] }}"
)


def eventually(condition):
    """Polls `condition` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + 60 * SLOWDOWN
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)
    return value


class Service:
    """A program under test. A subclass's `start` sets `process`, whose output goes to `log` in `folder`."""

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def log(self):
        """Returns what the program has written to stdout and stderr."""
        return (self.folder / "log").read_text()


class Daemon(Service):
    """A daemon with its own state directory, socket and config."""

    def __init__(self, config=""):
        self.folder = Path(tempfile.mkdtemp(prefix="sandboxd-test-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.address = str(self.folder / "socket")
        self.env = {**os.environ, "SANDBOXD_ADDRESS": self.address}
        (self.folder / "config.toml").write_text(BASE_CONFIG + config)
        self.start()

    def start(self):
        command = [SANDBOXD, "serve", "--config=config.toml", "--state-dir=state", "--socket=socket"]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        eventually(lambda: self.process.poll() is not None or self.cli("ls", check=False).returncode == 0)
        assert self.process.poll() is None, self.log()

    @contextmanager
    def frozen(self):
        """Makes the daemon hang until the `with` block ends. Its connections stay open."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def cli(self, *arguments, check=True):
        return subprocess.run(
            [SANDBOXD, *arguments], env=self.env, input="", capture_output=True, text=True, check=check
        )

    def run_ids(self):
        return self.cli("ls", "-q").stdout.split()

    def close(self):
        """Stops the daemon, and fails the test if it has left a Run behind."""
        if self.process.poll() is not None:
            self.start()
        if left := self.run_ids():
            self.cli("rm", *left, check=False)
        self.process.send_signal(signal.SIGTERM)
        status, log, folders = self.process.wait(), self.log(), list(self.folder.glob("state/runs/*"))
        shutil.rmtree(self.folder)
        assert (status, left, folders, "panicked" in log) == (0, [], [], False), log


class FaultyProxy:
    """A proxy between a client and a daemon, which breaks connections while the daemon stays up."""

    def __init__(self, daemon):
        self.address, self.target = f"{daemon.address}.proxy", daemon.address
        self.listener = socket.create_server(self.address, family=socket.AF_UNIX)
        self.pairs = []
        # While this is set, the daemon's responses are discarded.
        self.drop_responses = threading.Event()
        self.bytes_until_cut = math.inf
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                client_side, daemon_side = self.listener.accept()[0], socket.socket(socket.AF_UNIX)
                daemon_side.connect(self.target)
                self.pairs.append((client_side, daemon_side))
                for ends in (
                    (client_side, daemon_side, threading.Event()),
                    (daemon_side, client_side, self.drop_responses),
                ):
                    threading.Thread(target=self.relay, args=ends, daemon=True).start()

    def relay(self, source, sink, drop_responses):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.bytes_until_cut -= len(data)
                if self.bytes_until_cut < 0:
                    self.bytes_until_cut = math.inf
                    self.cut()
                if not drop_responses.is_set():
                    sink.sendall(data)

    def cut(self, notify_daemon=True):
        """Breaks every connection. Without `notify_daemon`, only the client's side is shut down."""
        pairs = list(self.pairs)
        for client_side, daemon_side in pairs:
            for end in [client_side, daemon_side] if notify_daemon else [client_side]:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
        self.drop_responses.clear()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.cut()
