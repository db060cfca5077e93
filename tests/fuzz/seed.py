"""Writes valid seed inputs for the fuzzer. A stream's first byte selects the size of its pieces."""

import ssl
from pathlib import Path

from net import query, request


def hello(version):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.maximum_version = version
    context.set_alpn_protocols(["h2", "http/1.1"])
    try:
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="example.com").do_handshake()
    except ssl.SSLWantReadError:
        return sent.read()


streams = [
    hello(ssl.TLSVersion.TLSv1_2),
    request("[2001:db8::1]:80", "example.com:443", "CONNECT") + hello(ssl.TLSVersion.TLSv1_3),
    request("example.com", "http://example.com/", "POST", "Content-Length: 2\r\nUpgrade: x\r\n") + b"hi",
    request("192.0.2.1", "/", "POST", "Transfer-Encoding: chunked\r\n") + b"2;x\r\nhi\r\n0\r\nA: b\r\n\r\n",
]
for index, stream in enumerate(streams):
    Path(f"stream/seed-{index}").write_bytes(b"\7" + stream)
Path("dns/seed").write_bytes(query([b"www", b"example", b"com"]))
