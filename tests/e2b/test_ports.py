"""Tests of `get_host`, which relays HTTP and WebSocket to a program in a sandbox."""

import asyncio
import json
import select
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from e2b import Sandbox
from websockets import InvalidStatus, connect

from endpoint import KEYS
from harness import CHECKOUT, eventually

# The server answers GET with the request's headers, and POST with its body. It echoes one WebSocket frame.
SERVER = """
import base64, hashlib, http.server, json

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            digest = hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest()
            accept = base64.b64encode(digest).decode()
            upgrade = {"Upgrade": "websocket", "Connection": "Upgrade"}
            self.answer(101, {**upgrade, "Sec-WebSocket-Accept": accept})
            length, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
            text = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([0x81, length]) + text)
            self.close_connection = True
            return
        body = json.dumps({"path": self.path, **self.headers}).encode()
        cookie = "a=b; Domain=e2b.example.com; Path=/"
        self.answer(200, {"Content-Length": len(body), "Set-Cookie": cookie}, body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, {"Content-Length": len(body)}, body)

http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
# This server reads nothing. Its small segments and buffer keep the kernel from holding much of a request.
STALLED_SERVER = """
import socket, time

listener = socket.socket()
listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
listener.bind(("127.0.0.1", 8001))
listener.listen(512)
open("listening", "w")
time.sleep(120)
"""


def token_of(sandbox):
    return {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}


def start_server(endpoint, **options):
    """Returns a new sandbox in which `SERVER` listens, and the host name of its port."""
    sandbox = Sandbox.create(**options)
    sandbox.files.write("server.py", SERVER)
    sandbox.commands.run("python3 server.py", background=True)
    host = sandbox.get_host(8000)
    eventually(lambda: endpoint.request(host, headers=token_of(sandbox)).status_code == 200)
    return sandbox, host


def test_a_port_needs_its_token_which_the_program_never_sees(each_endpoint):
    sandbox, host = start_server(each_endpoint)
    for headers in {}, token_of(Sandbox.create()):
        assert each_endpoint.request(host, headers=headers).status_code == 403

    headers = {**token_of(sandbox), "X-API-Key": KEYS["alice"], "Authorization": "Bearer its-own"}
    response = each_endpoint.request(host, path="/a%20b?c=d", headers=headers)
    seen = response.json()
    assert (seen["path"], seen["Host"], seen["Authorization"]) == ("/a%20b?c=d", host, "Bearer its-own")
    assert "e2b_" not in json.dumps(seen)
    assert response.headers["Set-Cookie"] == "a=b; Path=/"

    execute = each_endpoint.request(sandbox.get_host(49999), "POST", "/execute", token_of(sandbox), json={})
    assert execute.status_code == 401

    body = bytes(range(256)) * 20_000
    assert each_endpoint.request(host, "POST", headers=token_of(sandbox), content=body).content == body
    closed = each_endpoint.request(sandbox.get_host(8001), headers=token_of(sandbox))
    assert closed.status_code == 502 and "8001" in closed.text


def test_a_public_port_needs_no_token_even_after_a_restart(start_endpoint):
    endpoint = start_endpoint()
    network = {"allow_public_traffic": True, "mask_request_host": "app.example.com:${PORT}"}
    sandbox, host = start_server(endpoint, network=network)
    endpoint.restart()
    assert endpoint.request(host).json()["Host"] == "app.example.com:8000"
    assert endpoint.request(sandbox.get_host(49983), path="/envs").status_code == 401
    sandbox.kill()
    assert endpoint.request(host).status_code == 502


def test_uploads_that_a_public_port_does_not_read_stall_no_other_request(start_endpoint):
    endpoint = start_endpoint()
    sandbox, host = start_server(endpoint, network={"allow_public_traffic": True})
    sandbox.files.write("stalled.py", STALLED_SERVER)
    sandbox.commands.run("python3 stalled.py", background=True)
    eventually(lambda: sandbox.files.exists("listening"))
    head = f"POST / HTTP/1.1\r\nHost: {sandbox.get_host(8001)}\r\nContent-Length: {1 << 30}\r\n\r\n"
    with ExitStack() as stack:
        # This setting of the tests' own network namespace keeps the kernel from holding whole uploads.
        buffer_sizes = Path("/proc/sys/net/ipv4/tcp_rmem")
        stack.callback(buffer_sizes.write_text, buffer_sizes.read_text())
        buffer_sizes.write_text("4096 131072 131072")
        # Each stalled upload takes 256 to 512 KiB of the 64 MiB window of a connection to the daemon.
        unsent = {stack.enter_context(socket.socket()): 8 << 20 for _ in range(300)}
        for upload in unsent:
            upload.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
            upload.connect(("127.0.0.1", endpoint.port))
            upload.sendall(head.encode())
        while ready := select.select([], [upload for upload in unsent if unsent[upload] > 0], [], 1)[1]:
            for upload in ready:
                unsent[upload] -= upload.send(bytes(64 << 10), socket.MSG_DONTWAIT)
        assert min(unsent.values()) > 0
        assert sandbox.commands.run("echo alive", timeout=30).stdout == "alive\n"
        for headers in token_of(sandbox), None:
            assert endpoint.request(host, "POST", headers=headers, content=bytes(1 << 20)).status_code == 200


def test_an_older_sdk_makes_a_port_public_only_if_the_program_asks(endpoint):
    script = """if True:
        from e2b import Sandbox
        for network in {"deny_out": ["0.0.0.0/0"]}, {"allow_public_traffic": True}:
            print(Sandbox.create(network=network).get_host(8000))
    """
    hosts = subprocess.check_output([CHECKOUT / "target/e2b/agents/bin/python", "-Ic", script], text=True)
    # Nothing listens on the public port.
    assert [endpoint.request(host).status_code for host in hosts.split()] == [403, 502]


def test_a_websocket_is_relayed(tls_endpoint):
    sandbox, host = start_server(tls_endpoint)

    async def echo(headers):
        async with connect(f"wss://{host}/", additional_headers=headers, open_timeout=60) as websocket:
            await websocket.send("hello")
            return await websocket.recv()

    assert asyncio.run(echo(token_of(sandbox))) == "hello"
    with pytest.raises(InvalidStatus, match="403"):
        asyncio.run(echo({}))


def test_a_page_from_a_sandbox_can_use_neither_the_api_nor_another_sandbox(each_endpoint):
    endpoint, public = each_endpoint, {"allow_public_traffic": True}
    _, host = start_server(endpoint, network=public)
    other, other_host = start_server(endpoint, network=public)
    other.files.write("page.html", "<script></script>")
    origin = {"Origin": f"https://{host}"}
    access = {"E2b-Sandbox-Id": other.sandbox_id, "X-Access-Token": other._envd_access_token}

    # Every request to the page's own origin goes to the page's own server, even with stolen credentials.
    headers = {**origin, **access, "E2b-Sandbox-Port": "49983", "X-API-Key": KEYS["alice"]}
    for path in "/v2/sandboxes", "/envs":
        assert endpoint.request(host, path=path, headers=headers).json()["path"] == path

    # Each of these requests succeeds without the page's origin.
    url = other.download_url("page.html")
    for send in [
        lambda headers: endpoint.http().get("/v2/sandboxes", headers=headers),
        lambda headers: endpoint.http(None).get("/envs", headers={**access, **headers}),
        lambda headers: endpoint.http(None).get(url, headers=headers),
        lambda headers: endpoint.request(other_host, headers=headers),
    ]:
        assert [send(headers).status_code for headers in ({}, origin, {"Origin": "null"})] == [200, 403, 403]
    assert endpoint.request(other_host, headers={"Origin": "https://example.net"}).status_code == 200

    preflight = endpoint.http(None).options(
        "/sandboxes", headers={**origin, "Access-Control-Request-Method": "POST"}
    )
    assert not any(name.startswith("access-control") for name in preflight.headers)
    assert endpoint.http(None).get(url).headers["Content-Security-Policy"] == "sandbox"
    assert endpoint.http().get("/v2/sandboxes", headers={"Host": "rebound.example.net"}).status_code == 421
