"""Starts `sandboxd mcp gateway` as an unprivileged user, and has a minimal HTTP client for it."""

import itertools
import json
import os
import pwd
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from harness import SANDBOXD, SLOWDOWN, eventually
from stdio_client import CLIENT_INFO, META

USER = pwd.getpwnam("nobody")
AS_USER = {"user": USER.pw_uid, "group": USER.pw_gid, "extra_groups": []}
ISSUER = "https://login.example.com"
SERVER = Path(__file__).with_name("gateway_server.py")
DAEMON_CONFIG = 'socket_group = "nogroup"\n' + "".join(
    f"mcp.{mode} = {{ command = ['python3', '/server.py', '{mode}'], mounts = ['{SERVER}:/server.py'], "
    f"callers = ['uid:{USER.pw_uid}'] }}\n"
    for mode in ["both", "stateless", "handshake", "silent"]
)


class SigningKey:
    def __init__(self, key_id):
        self.id, self.private = key_id, ec.generate_private_key(ec.SECP256R1())
        self.jwk = {
            **jwt.algorithms.ECAlgorithm.to_jwk(self.private.public_key(), as_dict=True),
            "kid": key_id,
        }

    def sign(self, claims):
        return jwt.encode(claims, self.private, "ES256", headers={"kid": self.id})


class Installation:
    """A folder with a copy of the program that `USER` can run."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="sandboxd-test-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.program = shutil.copy(SANDBOXD, self.folder)

    def close(self):
        shutil.rmtree(self.folder)


class Gateway:
    """A gateway on a free port. With the default `issuer`, it trusts `key` through the file `jwks`."""

    def __init__(self, installation, daemon, *arguments, issuer=ISSUER, env=None):
        self.program, self.issuer, self.key = installation.program, issuer, SigningKey("first")
        self.folder = Path(tempfile.mkdtemp(dir=installation.folder))
        os.chown(self.folder, USER.pw_uid, USER.pw_gid)
        self.env = {"SANDBOXD_ADDRESS": daemon.address, "HOME": str(self.folder), **(env or {})}
        self.jwks = self.folder / "jwks.json"
        self.trust(self.key)
        options = [f"--issuer={issuer}"] * bool(issuer) + [f"--jwks={self.jwks}"] * (issuer == ISSUER)
        if not any(argument.startswith("--listen") for argument in arguments):
            options.append("--listen=127.0.0.1:0")
        with open(self.folder / "log", "w") as log:
            command = [self.program, "mcp", "gateway", *options, *arguments]
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log, **AS_USER)
        self.http = httpx.Client(timeout=60 * SLOWDOWN, verify=False, limits=httpx.Limits())

        def printed_url():
            if self.process.poll() is not None:
                raise ChildProcessError(self.log())
            return re.search(r"^(http\S+)/sandbox\n", self.log(), re.MULTILINE)

        self.url = eventually(printed_url)[1]

    def trust(self, *keys):
        new = self.folder / "new.json"
        new.write_text(json.dumps({"keys": [key.jwk for key in keys]}))
        new.chmod(0o644)
        new.rename(self.jwks)

    def cli(self, *arguments):
        return subprocess.run(
            [self.program, *arguments], env=self.env, capture_output=True, text=True, **AS_USER
        )

    def token(self, path, key=None, **claims):
        """Returns Alice's token for everything at `path`. A claim that is None is left out."""
        scope = path.strip("/").replace("/", ":")
        usual = {"iss": self.issuer, "aud": self.url + path, "sub": "alice", "scope": scope}
        claims = {**usual, "exp": int(time.time()) + 3600, **claims}
        return (key or self.key).sign({name: value for name, value in claims.items() if value is not None})

    def client(self, path="/mcp/both", token=None, **claims):
        return HttpClient(self.http, self.url + path, token or self.token(path, **claims))

    def log(self):
        return (self.folder / "log").read_text()

    def close(self):
        self.http.close()
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log(), self.log()


class HttpClient:
    """A client of the stateless revision, until `initialize` has been called."""

    def __init__(self, http, url, token):
        self.http, self.url, self.ids = http, url, itertools.count(1)
        self.headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
        self.is_stateless = True

    def initialize(self):
        self.is_stateless = False
        params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": CLIENT_INFO}
        response = self.post("initialize", params)
        assert "result" in response.json(), response.text
        self.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
        assert self.send({"method": "notifications/initialized"}).status_code == 202
        return self

    def build(self, method, params=None, headers=None, request_id=None):
        """Returns the options of a request. A header that is None is left out."""
        params, usual = dict(params or {}), {}
        if self.is_stateless:
            params["_meta"] = {**META, **params.get("_meta", {})}
            name = params.get("name") or params.get("uri")
            usual = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": method, "Mcp-Name": name}
        headers = {**self.headers, **usual, **(headers or {})}
        message = {"jsonrpc": "2.0", "id": request_id or next(self.ids), "method": method, "params": params}
        return {
            "json": message,
            "headers": {name: value for name, value in headers.items() if value is not None},
        }

    def post(self, *request, **options):
        return self.http.post(self.url, **self.build(*request, **options))

    def send(self, message):
        return self.http.post(self.url, json={"jsonrpc": "2.0", **message}, headers=self.headers)

    @contextmanager
    def stream(self, method=None, *request, **options):
        """Yields the messages of a reply as they arrive. With no `method`, it sends a GET request."""
        options = self.build(method, *request, **options) if method else {"headers": self.headers}
        with self.http.stream("POST" if method else "GET", self.url, **options) as response:
            assert response.status_code == 200, response.read()
            yield read_messages(response)

    def result(self, *request, **options):
        with self.stream(*request, **options) as messages:
            *_, answer = messages
        assert "result" in answer, answer
        return answer["result"]

    def call(self, tool, **arguments):
        """Returns the text of a tool's result, which must not be an error."""
        result = self.result("tools/call", {"name": tool, "arguments": arguments})
        assert not result.get("isError"), result
        return result["content"][0]["text"]

    def received(self):
        """Returns the messages that the fixture server has received."""
        return [json.loads(line) for line in json.loads(self.call("received"))["lines"]]

    def cancellations(self):
        """Returns the ids of the requests whose cancellation the fixture server has received."""
        return [
            it["params"]["requestId"]
            for it in self.received()
            if it.get("method") == "notifications/cancelled"
        ]

    def delete(self):
        return self.http.delete(self.url, headers=self.headers)


def wait_call(**arguments):
    """Returns a call that reports progress at once, and then waits for a call of `release`."""
    return "tools/call", {"name": "wait", "arguments": arguments, "_meta": {"progressToken": "token"}}


def read_messages(response):
    if response.headers["Content-Type"] == "application/json":
        yield json.loads(response.read())
    else:
        yield from (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


def error_of(response):
    """Returns the HTTP status and the JSON-RPC error code."""
    return response.status_code, response.json()["error"]["code"]


def challenge_of(response):
    scheme, parameters = response.headers["WWW-Authenticate"].split(" ", 1)
    assert scheme == "Bearer"
    return dict(re.findall(r'(\w+)="([^"]*)"', parameters))
