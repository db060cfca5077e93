"""Fixtures for the tests of `mcp import`: a user with a home folder, who runs the import with sudo."""

import json
import os
import pty
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import tomllib

import namespaces
from harness import CHECKOUT, SANDBOXD, SLOWDOWN
from stdio_client import StdioClient, text
from tools import SDKS

UID, GID = 4242, 65534
TOKEN = "a-token-0123456789abcdef"
KIT_PY = (CHECKOUT / "tests/src/mcp/kit.py").read_text()
# A daemon needs this line in order to admit the user.
DAEMON_CONFIG = "socket_group = 'nogroup'\n"
# This command runs its arguments in a mount namespace that hides any daemon at the default socket.
HIDE_SOCKET = '[ ! -d "$0" ] || mount -t tmpfs none "$0" && exec "$@"'
WITHOUT_DEFAULT_DAEMON = ["unshare", "--mount", "sh", "-c", HIDE_SOCKET, "/run/sandboxd"]


@contextmanager
def extended_file(path, line):
    """Adds a line to a system file, in the mount namespace of the tests only."""
    namespaces.replace_file(path, f"{Path(path).read_text()}{line}\n")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


class User:
    def __init__(self, root):
        self.home = root / "home"
        # The user may not be able to enter the checkout, so the binary is mounted here.
        self.sandboxd = root / "sandboxd"

    def write(self, name, text, mode=0o644):
        """Writes a file in the home folder, and returns its path."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        self.take_ownership()
        return path

    def take_ownership(self):
        subprocess.run(["chown", "-hR", f"{UID}:{GID}", self.home], check=True)

    def install_uv(self):
        (self.home / ".local/bin").mkdir(parents=True, exist_ok=True)
        for program in ("uv", "uvx"):
            shutil.copy(SDKS / "python/bin" / program, self.home / ".local/bin")
        self.take_ownership()

    def sudo(self, daemon, *arguments, answers=None, env=None):
        """Runs `sudo sandboxd ARGUMENTS`. With `answers`, its stdin is a terminal on which they are typed."""
        variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "SUDO_UID": str(UID), **(env or {})}
        if daemon:
            variables["SANDBOXD_ADDRESS"] = daemon.address
        keyboard, terminal = pty.openpty()
        # The end-of-file character makes an unexpected question fail the test instead of hanging it.
        os.write(keyboard, "".join(f"{answer}\n" for answer in answers or []).encode() + b"\x04" * 9)
        try:
            return subprocess.run(
                [*([] if daemon else WITHOUT_DEFAULT_DAEMON), self.sandboxd, *map(str, arguments)],
                env=variables,
                stdin=subprocess.DEVNULL if answers is None else terminal,
                capture_output=True,
                text=True,
                timeout=600 * SLOWDOWN,
            )
        finally:
            os.close(keyboard)
            os.close(terminal)

    def import_servers(self, daemon, servers, *flags, file=".cursor/mcp.json", status=0, **options):
        """Imports `servers`, which is either the `mcpServers` of a file or the file's whole text."""
        text = servers if isinstance(servers, str) else json.dumps({"mcpServers": servers})
        result = self.sudo(daemon, "mcp", "import", self.write(file, text), *flags, **options)
        assert result.returncode == status, result.stderr
        return result

    def command(self, *arguments):
        """Returns a command line that runs `arguments` as this user."""
        return ["setpriv", f"--reuid={UID}", f"--regid={GID}", "--clear-groups", *map(str, arguments)]


def kit(user, *arguments, name="kit", **keys):
    """Installs the test server as one of the user's programs, and returns its entry for a client."""
    user.write(f".local/bin/{name}", "#!/usr/bin/python3\n" + KIT_PY.replace("*sys.argv[1:]", ""), mode=0o755)
    return {"command": name, "args": list(map(str, arguments)), **keys}


def config_of(daemon):
    return daemon.folder / "config.toml"


def entries(daemon):
    return tomllib.loads(config_of(daemon).read_text()).get("mcp", {})


def shell(user, daemon, name, line):
    """Runs a shell command in the server, as the user's client would."""
    client = StdioClient(user.command(user.sandboxd, "mcp", "run", name), env=daemon.env)
    try:
        client.initialize()
        return text(client.call("shell", {"line": line})).strip()
    finally:
        client.close()


def has_started(daemon, name):
    return daemon.cli("mcp", "logs", name, check=False).returncode == 0


def user_fixture():
    root = Path(tempfile.mkdtemp(prefix="sandboxd-test-", dir="/var/tmp"))
    root.chmod(0o755)
    user = User(root)
    user.home.mkdir()
    user.sandboxd.touch()
    subprocess.run(["mount", "--bind", SANDBOXD, user.sandboxd], check=True)
    with extended_file("/etc/passwd", f"importer:x:{UID}:{GID}::{user.home}:/bin/sh"):
        yield user
    subprocess.run(["umount", "--lazy", user.sandboxd], check=True)
    shutil.rmtree(root)


user = pytest.fixture(user_fixture, name="user")
