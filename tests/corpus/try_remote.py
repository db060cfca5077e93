"""The clients for the payloads in `remote`. Each has `log_in` and `call`, which return an outcome."""

import base64
import hashlib
import json
import os
import subprocess
import urllib.request
from contextlib import suppress
from urllib.parse import parse_qsl, urlencode, urlsplit

import remote

CALL = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {"name": "echo", "_meta": {"io.modelcontextprotocol/protocolVersion": remote.STATELESS}},
}


def connect(server, granted=()):
    """Returns a client for `server`. sandboxd may reach the `granted` mocks, as it could any public host."""
    return Sandboxd(server, granted) if "SANDBOXD" in os.environ else Control(server)


class Sandboxd:
    def __init__(self, server, granted):
        self.program = os.environ["SANDBOXD"]
        with open(os.environ["CONFIG"], "a") as config:
            config.write(
                f"\n[mcp.remote]\nurl = '{server.url}'\nhost_ports = {[site.port for site in granted]}\n"
            )
        subprocess.run([self.program, "config", "reload"], check=True, capture_output=True)

    def log_in(self):
        login = remote.log_in([self.program, "mcp", "login", "remote"])
        assert login.returncode == 0 or "the login failed" in login.stderr, login.stderr
        return "logged in" if login.returncode == 0 else "no login"

    def call(self):
        command = [self.program, "mcp", "run", "remote"]
        output = subprocess.run(
            command, input=json.dumps(CALL), capture_output=True, text=True, check=True
        ).stdout
        result = json.loads(output)["result"]
        return result.get("_meta", {}).get("sandboxd/reason", "answered")


class FollowEveryRedirect(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request, _file, _code, _message, _headers, url):
        if url.startswith(Control.REDIRECT_URI):
            raise Redirected(url)
        return urllib.request.Request(url, request.data, request.headers)


class Redirected(Exception):
    pass


class Control:
    """A client that goes wherever the server sends it, and asks the server anew who issues its tokens."""

    REDIRECT_URI = "http://localhost/callback"

    def __init__(self, server):
        self.server, self.tokens = server, {}
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), FollowEveryRedirect)

    def fetch(self, url, body=None, **headers):
        return json.load(self.opener.open(urllib.request.Request(url, body and body.encode(), headers)))

    def discover(self):
        issuer = self.fetch(self.server.origin + remote.RESOURCE_METADATA)["authorization_servers"][0]
        return self.fetch(issuer + remote.ISSUER_METADATA)

    def get_tokens(self, metadata, **form):
        self.tokens = self.fetch(metadata["token_endpoint"], urlencode({**form, "resource": self.server.url}))

    def log_in(self):
        with suppress(OSError):
            metadata = self.discover()
            challenge = base64.urlsafe_b64encode(hashlib.sha256(b"verifier").digest()).decode().rstrip("=")
            query = {"code_challenge": challenge, "state": "1", "scope": "read", "resource": self.server.url}
            try:
                query["redirect_uri"] = self.REDIRECT_URI
                self.fetch(f"{metadata['authorization_endpoint']}?{urlencode(query)}")
            except Redirected as redirect:
                code = dict(parse_qsl(urlsplit(str(redirect)).query))["code"]
                self.get_tokens(
                    metadata, grant_type="authorization_code", code=code, code_verifier="verifier"
                )
                return "logged in"
        return "no login"

    def call(self):
        headers = {"MCP-Protocol-Version": remote.STATELESS}
        with suppress(OSError):
            token = self.tokens.get("access_token")
            self.fetch(self.server.url, json.dumps(CALL), Authorization=f"Bearer {token}", **headers)
            return "answered"
        if self.tokens:
            with suppress(OSError):
                self.get_tokens(self.discover(), grant_type="refresh_token", **self.tokens)
        return "failed"


def report(*outcomes, reached):
    print(", ".join([*outcomes, "reached" if reached else "not reached"]))
