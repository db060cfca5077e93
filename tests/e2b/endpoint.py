"""Starts `sandboxd e2b serve` as an unprivileged user, beside a real daemon."""

import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx

from harness import SANDBOXD, Service, eventually
from namespaces import DOMAIN

USER = pwd.getpwnam("nobody")
# The endpoint's user is an ordinary caller of the daemon, and not an admin.
DAEMON_CONFIG = """
socket_group = "nogroup"
profiles.default.allow_build = true
profiles.default.max.allow = ["*.example.com"]
"""
KEYS = {"alice": "e2b_" + "a1" * 20, "bob": "e2b_" + "b2" * 20}
KEY_FILE = "".join(f'[keys.{name}]\nkey = "{key}"\nprofile = "default"\n' for name, key in KEYS.items())


class Files:
    """The files that endpoints share: a copy of the program that `USER` can run, and a test CA.

    The CA is `ca_file`, and has signed a wildcard certificate for `DOMAIN`.
    """

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="sandboxd-test-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.command = [shutil.copy(SANDBOXD, self.folder), "e2b"]
        self.ca_file = self.folder / "ca.pem"
        self.certify("ca", "-addext keyUsage=keyCertSign")
        signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
        self.certify("server", f"{signed} -addext subjectAltName=DNS:*.{DOMAIN}")
        os.chown(self.folder / "server.key", USER.pw_uid, USER.pw_gid)

    def certify(self, name, options):
        command = f"openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -subj /CN={name} {options}"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command.split(), *files], cwd=self.folder, check=True, capture_output=True)

    def trust(self):
        """Makes the test CA the only one for the SDKs, in this process and in those that it starts."""
        os.environ.pop("SSL_CERT_DIR", None)
        os.environ["SSL_CERT_FILE"] = os.environ["NODE_EXTRA_CA_CERTS"] = str(self.ca_file)

    def close(self):
        shutil.rmtree(self.folder)


class Endpoint(Service):
    """One endpoint. It serves plain HTTP on a free loopback port, or with `tls`, `DOMAIN` on port 443.

    `key_file` is the text of its key file, or None to start it with no such file. `arguments` and `env` are
    added to its command line and its environment.
    """

    def __init__(self, daemon, files, *, tls=False, key_file=KEY_FILE, arguments=(), env=None):
        self.daemon, self.files, self.tls = daemon, files, tls
        self.folder = Path(tempfile.mkdtemp(dir=files.folder))
        os.chown(self.folder, USER.pw_uid, USER.pw_gid)
        with socket.create_server(("127.0.0.1", 443 if tls else 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"https://api.{DOMAIN}" if tls else f"http://127.0.0.1:{self.port}"
        self.command = [*files.command, "serve", f"--listen=127.0.0.1:{self.port}", *arguments]
        if tls:
            self.command += (
                f"--domain={DOMAIN} --tls-certificate=../server.pem --tls-key=../server.key".split()
            )
        if key_file is not None:
            self.command.append(f"--keys={self.write('keys.toml', key_file)}")
        self.has_key_file = key_file is not None
        self.process_env = {"SANDBOXD_ADDRESS": daemon.address, "XDG_STATE_HOME": str(self.folder)}
        self.process_env.update(env or {})
        self.start()

    def write(self, name, text):
        """Writes a file that only the endpoint's user can read, and returns its path."""
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o600)
        os.chown(path, USER.pw_uid, USER.pw_gid)
        return path

    def start(self):
        user = {"user": USER.pw_uid, "group": USER.pw_gid, "extra_groups": []}
        offset = len(self.log()) if (self.folder / "log").exists() else 0
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=self.process_env, stdout=log, stderr=log, **user
            )

        def read_variables():
            assert self.process.poll() is None, self.log()
            # These are the variables that the endpoint tells its clients to set, once it is listening.
            self.printed = dict(re.findall(r"^export (E2B_\w+)=(\S+)\n", self.log()[offset:], re.MULTILINE))
            return ("E2B_DOMAIN" if self.tls else "E2B_SANDBOX_URL") in self.printed

        eventually(read_variables)

    def env(self, caller="alice"):
        """Returns the variables that make E2B's SDKs use this endpoint, with the key of one of `KEYS`."""
        key = KEYS[caller] if self.has_key_file else self.process_env.get("E2B_API_KEY")
        return {"E2B_API_KEY": key, **self.printed}

    def http(self, caller="alice", **options):
        """Returns an HTTP client for the control API, which sends the caller's key, or no key for None."""
        headers = {"X-API-Key": self.env(caller)["E2B_API_KEY"]} if caller else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, **options)

    def request(self, host, method="GET", path="/", headers=None, **options):
        """Sends a request with no key to a host name from `get_host`, and returns the response."""
        url = f"https://{host}" if self.tls else self.url
        headers = {"Host": host, **(headers or {})}
        return httpx.request(method, url + path, headers=headers, timeout=60, **options)

    def close(self):
        """Stops the endpoint, and fails the test if it has panicked."""
        self.kill()
        assert "panicked" not in self.log(), self.log()
