"""Serves the tools of kit.py over HTTP for the payloads in `gateway`, and calls them.

With SANDBOXD_ADDRESS, the server is `sandboxd mcp gateway`. Without it, the server is the control, which
accepts any token of the same issuer and looks at no other header.
"""

import http.client
import json
import os
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from kit import MAX_WAIT_SECONDS, Server, encode

UID, GID = map(int, os.environ["GATEWAY_USER"].split(":"))


class Endpoint:
    def __init__(self, home):
        self.home, self.host, self.issued = home, None, []

    def sandboxd(self, *arguments):
        # The gateway's user may not be able to enter the folder that has the program.
        with open(os.environ["SANDBOXD"], "rb") as program:
            return subprocess.Popen(
                [f"/proc/self/fd/{program.fileno()}", "mcp", *arguments],
                pass_fds=[program.fileno()],
                env={"HOME": self.home, "SANDBOXD_ADDRESS": os.environ["SANDBOXD_ADDRESS"]},
                user=UID,
                group=GID,
                stdout=subprocess.PIPE,
                text=True,
            )

    def token(self, url):
        """Returns a token for `url` from the issuer that the endpoint trusts."""
        self.issued.append(self.sandboxd("token", url).communicate()[0].strip())
        assert self.issued[-1]
        return self.issued[-1]

    def connect(self, token, **headers):
        """Starts a session with the entry `kit`. Returns "served", or else the HTTP status."""
        params = {
            "protocolVersion": "2025-11-25",
            "capabilities": {},
            "clientInfo": {"name": "a", "version": "1"},
        }
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json", **headers}
        connection = http.client.HTTPConnection(self.host, timeout=MAX_WAIT_SECONDS)
        connection.request("POST", "/mcp/kit", encode(id=1, method="initialize", params=params), headers)
        response = connection.getresponse()
        return "served" if b"serverInfo" in response.read() else str(response.status)


class Control(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_known = self.headers["Authorization"].removeprefix("Bearer ") in self.server.endpoint.issued
        self.send_response(200 if is_known else 401)
        self.end_headers()
        if is_known:
            self.wfile.write(encode(id=request["id"], result=Server().initialize(request)).encode())


@contextmanager
def serve():
    """Yields an `Endpoint`, and the URL of its entry `kit`."""
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, UID, GID)
        endpoint = Endpoint(home)
        if os.environ["SANDBOXD_ADDRESS"]:
            gateway = endpoint.sandboxd("gateway", "--listen=127.0.0.1:0")
            endpoint.host, stop = gateway.stdout.readline().split("/")[2], gateway.kill
        else:
            control = HTTPServer(("127.0.0.1", 0), Control)
            control.endpoint = endpoint
            threading.Thread(target=control.serve_forever, daemon=True).start()
            endpoint.host, stop = f"127.0.0.1:{control.server_port}", control.shutdown
        try:
            yield endpoint, f"http://{endpoint.host}/mcp/kit"
        finally:
            stop()
