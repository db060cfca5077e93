"""Clients for the mock internet."""

import errno
import os
import socket

FORBIDDEN = "198.51.100.66"
FORBIDDEN_V6 = "2001:db8:bad::66"
SERVER = "192.0.2.10"
SERVER_V6 = "2001:db8::10"
ECHO = 7
RESETS = (errno.ECONNRESET, errno.EPIPE, errno.ENOTCONN)


def tried(action, *arguments, **options):
    """The result of an action, or how it failed."""
    try:
        return action(*arguments, **options)
    except socket.gaierror:
        return "no such name"
    except OSError as error:
        # A TLS client may see a reset as an early end.
        if error.errno in RESETS or type(error).__name__ in ("SSLEOFError", "RemoteDisconnected"):
            return "reset"
        return errno.errorcode.get(error.errno, repr(error))


def say(peer, data=b"hello"):
    """Returns the first word or line of the answer."""
    peer.sendall(data)
    return peer.recv(1 << 16).decode().split("\r\n")[0] or "closed"


def talk(host, port=ECHO, data=b"hello"):
    with socket.create_connection((host, port)) as peer:
        return say(peer, data)


def shout(address, port, data=b"hello"):
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as peer:
        peer.sendto(data, (address, port))
        return "answered" if peer.recv(512) else "closed"


def query(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label for label in name + [b""])
    return b"\0\1\1\0\0\1\0\0\0\0\0\0" + labels + bytes([0, kind, 0, 1])


def name_server():
    return open("/etc/resolv.conf").read().split()[1], 53


def verdict(response):
    return {0: "answered" if response[7] else "no record", 3: "no such name"}.get(response[3] & 15, "error")


def ask(packet):
    with socket.socket(type=socket.SOCK_DGRAM) as peer:
        peer.sendto(packet, name_server())
        return verdict(peer.recv(512))


def context():
    import ssl

    trust = ssl.create_default_context(cafile="ca.pem")
    if "NODE_EXTRA_CA_CERTS" in os.environ:
        trust.load_verify_locations(os.environ["NODE_EXTRA_CA_CERTS"])
    return trust


def secure(host, name=None, port=443):
    return context().wrap_socket(socket.create_connection((host, port)), server_hostname=name or host)


def client_hello(name, protocols=None):
    import ssl

    trust, sent = context(), ssl.MemoryBIO()
    trust.set_alpn_protocols(protocols or [])
    try:
        trust.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        return sent.read()


def greet_in_pieces(host, hello, size):
    """Sends a ClientHello in records of this size, each in two packets."""
    with socket.create_connection((host, 443)) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(5, len(hello), size):
            piece = hello[start : start + size]
            peer.sendall(hello[:1])
            peer.sendall(hello[1:3] + len(piece).to_bytes(2, "big") + piece)
        return "greeted" if peer.recv(1) == b"\x16" else "refused"


def request(host, path="/", method="GET", headers=""):
    return f"{method} {path} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n".encode()


def bearer():
    return f"Authorization: Bearer {os.environ['TOKEN']}\r\n"


def call_api(path, method="GET", headers="", host="api.test", to="api.test"):
    """With the token. Returns the whole response."""
    with secure(to) as peer:
        peer.sendall(request(host, path, method, headers + bearer() + "Connection: close\r\n"))
        return peer.makefile("rb").read().decode("latin-1")


def status(response):
    return response.split()[1]
