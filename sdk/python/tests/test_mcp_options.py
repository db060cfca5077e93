"""Tests of subjects, remote servers and content filters, as the SDK shows them."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import sandboxd
from harness import CHECKOUT
from sandboxd import errors, v1

KIT = f"""
[mcp.kit]
command = ["python3", "/kit.py"]
mounts = ["{CHECKOUT}/tests/src/mcp/kit.py:/kit.py"]
"""


class AsksForLogin(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Bearer")
        self.send_header("Content-Length", "0")
        self.end_headers()


def test_each_subject_has_its_own_data_folder(start_daemon):
    start_daemon(f"{KIT}data_dir = '/data'")
    with sandboxd.Client() as client:

        def shell(subject, line):
            with client.start_mcp("kit", subject=subject) as session:
                return session.call_tool("shell", {"line": line}).text

        shell("alice", "touch /data/note")
        assert ["note" in shell(subject, "ls /data") for subject in ("alice", "bob", None)] == [
            True,
            False,
            False,
        ]


def test_a_blocked_argument_raises_content_blocked(start_daemon):
    start_daemon(f"{KIT}argument_filters.shell_metacharacters = 'block'")
    with (
        sandboxd.Client() as client,
        client.start_mcp("kit") as session,
        pytest.raises(errors.ContentBlocked),
    ):
        session.call_tool("echo", {"text": "a;true"})


def test_a_remote_server_that_needs_a_login_raises_that_and_is_listed_so(start_daemon):
    with ThreadingHTTPServer(("127.0.0.1", 0), AsksForLogin) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/mcp"
        start_daemon(f"mcp.remote.url = '{url}'")
        with sandboxd.Client() as client:
            with (
                pytest.raises(errors.LoginRequired, match="mcp login"),
                client.start_mcp("remote") as session,
            ):
                session.list_tools()
            [listed] = client.list_mcp_servers()
        server.shutdown()
    assert (listed.url, listed.login_state) == (url, v1.MCP_LOGIN_STATE_REQUIRED)
