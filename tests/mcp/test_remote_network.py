"""Tests which addresses a remote server and its discovery may lead to, with TLS.

The mocks listen in a second network namespace, which a veth pair joins to the tests' own. It has addresses
that count as public and one that is private, and it has no route out.
"""

import ctypes
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import namespaces
from authority import SIGN_WITH_CA, Authority
from remote_fixtures import Remotes, outcome, remote
from stdio_client import META

ADDRESSES = {"mcp.far.test": "11.0.0.2", "auth.far.test": "11.0.0.3", "inside.far.test": "10.77.0.2"}


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture(scope="module")
def far_side():
    """A thread in the second network namespace."""

    def enter():
        assert ctypes.CDLL(None).unshare(namespaces.CLONE_NEWNET) == 0
        addresses = [f"address add {address}/24 dev far" for address in ADDRESSES.values()]
        ip(f"link add far type veth peer name near netns {os.getpid()}", *addresses, "link set far up")

    with ThreadPoolExecutor(1) as thread:
        thread.submit(enter).result()
        ip("address add 11.0.0.1/24 dev near", "address add 10.77.0.1/24 dev near", "link set near up")
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        namespaces.replace_file("/etc/hosts", f"{Path('/etc/hosts').read_text()}\n{names}")
        yield thread
        ip("link delete near")


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    names = ",".join(f"DNS:{name}" for name in ADDRESSES)
    Authority(folder, ["127.0.0.1"]).openssl(
        "far", "/CN=far", *SIGN_WITH_CA, "-addext", f"subjectAltName={names}"
    )
    return folder


@pytest.fixture
def start(far_side, certificates, site):
    """A function that starts a mock at one of the far side's names."""

    def start(kind, name, port=443):
        listener = far_side.submit(socket.create_server, (ADDRESSES[name], port)).result()
        if port == 80:
            return site(kind, listener, f"http://{name}")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates / "far.pem", certificates / "far.key")
        listener = context.wrap_socket(listener, server_side=True, do_handshake_on_connect=False)
        return site(kind, listener, f"https://{name}" + (f":{port}" if port != 443 else ""))

    return start


@pytest.fixture(scope="module")
def trusting(start_shared_daemon, certificates):
    """A daemon that trusts the mocks' certificates, and that grants the private network."""
    config = f"egress.ca_file = '{certificates}/ca.pem'\negress.internal_networks = ['10.77.0.0/24']"
    return Remotes(start_shared_daemon(config))


def browser(certificates):
    context = ssl.create_default_context(cafile=certificates / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return lambda page, _: remote.visit(page, context=context)


@pytest.fixture
def log_in(trusting, certificates):
    return lambda name: trusting.log_in(name, browser=browser(certificates))


@pytest.fixture
def call(connect):
    """A function that calls `echo` through a new entry, and returns the whole result as text."""
    return lambda remotes, url: str(
        connect(remotes.daemon, "mcp", "run", remotes.add(url)).call("echo", _meta=META)
    )


def test_an_issuer_on_another_public_host_needs_no_setting(start, trusting, log_in, connect):
    server = start(remote.RemoteServer, "mcp.far.test")
    server.issuer = start(remote.Issuer, "auth.far.test")
    assert (login := log_in(name := trusting.add(server.url))).returncode == 0, login.stderr
    server.issuer.access_tokens.clear()
    assert outcome(connect(trusting.daemon, "mcp", "run", name).call("echo", _meta=META)) == "echo"
    assert server.issuer.refreshes == 1


class ProxyRequest(socketserver.StreamRequestHandler):
    def handle(self):
        target = self.rfile.readline().split()[1].decode()
        while self.rfile.readline().strip():
            pass
        self.server.targets.add(target)
        with socket.create_connection(tuple(target.split(":"))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {far: self.connection, self.connection: far}
            while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                peers[source].sendall(data)


def test_the_server_and_its_issuer_are_reached_through_the_proxy(start, start_daemon, certificates, connect):
    server = start(remote.RemoteServer, "mcp.far.test")
    server.issuer = start(remote.Issuer, "auth.far.test")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyRequest) as proxy:
        proxy.targets, proxy.daemon_threads = set(), True
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_address[1]}"
        own = Remotes(start_daemon(f"egress = {{ ca_file = '{certificates}/ca.pem', proxy = '{address}' }}"))
        assert own.log_in(name := own.add(server.url), browser=browser(certificates)).returncode == 0
        assert proxy.targets == {"mcp.far.test:443", "auth.far.test:443"}
        proxy.targets.clear()
        server.issuer.access_tokens.clear()
        assert outcome(connect(own.daemon, "mcp", "run", name).call("echo", _meta=META)) == "echo"
        assert proxy.targets == {"mcp.far.test:443", "auth.far.test:443"}
        proxy.shutdown()
    assert "upstream proxy failed" in str(connect(own.daemon, "mcp", "run", name).call("echo", _meta=META))
    assert server.calls == ["echo"]


@pytest.mark.parametrize(
    ("host", "port", "problem"),
    [
        ("inside.far.test", 443, "it has an internal address"),
        ("auth.far.test", 8443, "in `allow` would permit it"),
    ],
)
def test_any_other_issuer_must_be_listed_even_in_a_granted_network(
    start, trusting, log_in, host, port, problem
):
    server = start(remote.RemoteServer, "mcp.far.test")
    server.issuer = start(remote.Issuer, host, port)
    assert problem in log_in(trusting.add(server.url)).stderr
    assert server.issuer.received == []
    denied = [record["target"] for record in trusting.audit("connect") if record["outcome"] == "denied"]
    assert f"{host}:{port}" in denied
    assert log_in(trusting.add(server.url, f"allow = ['{host}:{port}']")).returncode == 0


def test_a_server_with_tls_cannot_name_an_issuer_without(start, trusting, log_in):
    server = start(remote.RemoteServer, "mcp.far.test")
    server.issuer = start(remote.Issuer, "inside.far.test", 80)
    assert "not a plain https URL" in log_in(trusting.add(server.url, "allow = ['inside.far.test']")).stderr
    assert not server.issuer.has_seen("POST")


def test_plain_http_works_only_in_a_granted_network(start, trusting, remotes, call):
    public, private = (start(remote.RemoteServer, name, 80) for name in ("mcp.far.test", "inside.far.test"))
    assert "only with https" in call(trusting, public.url)
    for url in private.url, "http://10.77.0.2/mcp":
        assert "egress.internal_networks does not grant" in call(remotes, url)
    assert public.received + private.received == []
    for url in private.url, "http://10.77.0.2/mcp":
        assert "'text': 'echo'" in call(trusting, url)


def test_the_servers_certificate_is_verified(start, trusting, remotes, call):
    server = start(remote.RemoteServer, "mcp.far.test")
    assert "UnknownIssuer" in call(remotes, server.url)
    assert "not valid for name" in call(trusting, "https://11.0.0.2/mcp")
    assert server.received == []
