"""A real daemon of a test's own. The variables are those of the Rust suites."""

import math
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
SANDBOXD = os.environ.get("SANDBOXD_BIN", str(CHECKOUT / "target/debug/sandboxd"))
BACKEND = os.environ.get("SANDBOXD_TEST_BACKEND", "jail")
SLOWDOWN = int(os.environ.get("SANDBOXD_TEST_SLOWDOWN", 1))
GUEST = os.environ.get("SANDBOXD_TEST_GUEST", "/nonexistent")

BASE_CONFIG = f"""
image_dir = "{GUEST}/images"
microvm.kernel = "{GUEST}/vmlinux"
microvm.initramfs = "{GUEST}/initramfs"
microvm.template_dir = "/var/tmp/sandboxd-test-templates"
microvm.max_templates = 100
microvm.boot_timeout = {30 * SLOWDOWN}
profiles.default.backend = "{BACKEND}"
"""


def eventually(condition):
    deadline = time.monotonic() + 60 * SLOWDOWN
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.02)
    return value


class Daemon:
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

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def cli(self, *arguments, check=True):
        return subprocess.run(
            [SANDBOXD, *arguments], env=self.env, input="", capture_output=True, text=True, check=check
        )

    def run_ids(self):
        return self.cli("ls", "-q").stdout.split()

    def log(self):
        return (self.folder / "log").read_text()

    def close(self):
        """No test may leave a Run behind."""
        if self.process.poll() is not None:
            self.start()
        if left := self.run_ids():
            self.cli("rm", *left, check=False)
        self.process.send_signal(signal.SIGTERM)
        status, log, folders = self.process.wait(), self.log(), list(self.folder.glob("state/runs/*"))
        shutil.rmtree(self.folder)
        assert (status, left, folders, "panicked" in log) == (0, [], [], False), log


class Wire:
    """Lies between a client and a daemon that stays up, and can be cut."""

    def __init__(self, daemon):
        self.address, self.target = f"{daemon.address}.wire", daemon.address
        self.listener = socket.create_server(self.address, family=socket.AF_UNIX)
        self.pairs = []
        # While it is set, the daemon's answers go nowhere.
        self.is_deaf = threading.Event()
        self.bytes_until_cut = math.inf
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(self.target)
                self.pairs.append((near, far))
                for ends in (near, far, threading.Event()), (far, near, self.is_deaf):
                    threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, sink, is_deaf):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.bytes_until_cut -= len(data)
                if self.bytes_until_cut < 0:
                    self.bytes_until_cut = math.inf
                    self.cut()
                if not is_deaf.is_set():
                    sink.sendall(data)

    def cut(self, tell_daemon=True):
        pairs = list(self.pairs)
        for near, far in pairs:
            for end in [near, far] if tell_daemon else [near]:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
        self.is_deaf.clear()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.cut()
