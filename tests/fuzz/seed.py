"""Writes the seed inputs of each fuzz target into a folder that is named after the target.

The checks in `src` explain the format of each input.
"""

import gzip
import io
import json
import platform
import ssl
import struct
import tarfile
from ipaddress import ip_address
from pathlib import Path

from net import dns_query, request


def hello(version):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.maximum_version = version
    context.set_alpn_protocols(["h2", "http/1.1"])
    try:
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="example.com").do_handshake()
    except ssl.SSLWantReadError:
        return sent.read()


def syn(client, server):
    """Returns a SYN packet with an MSS option. Its checksums are left at zero."""
    tcp = struct.pack("!HHIIBBHHH", 40000, 443, 7, 0, 6 << 4, 2, 65535, 0, 0) + b"\2\4\5\xb4"
    addresses = ip_address(client).packed + ip_address(server).packed
    if ip_address(client).version == 4:
        return struct.pack("!BBHHHBBH", 0x45, 0, 20 + len(tcp), 0, 0, 64, 6, 0) + addresses + tcp
    return struct.pack("!IHBB", 6 << 28, len(tcp), 6, 64) + addresses + tcp


def archive(tar_format):
    """Returns a tar archive with a long name, an extended attribute and a symlink."""
    file, link, output = tarfile.TarInfo("a/" * 60 + "file"), tarfile.TarInfo("link"), io.BytesIO()
    file.size, file.pax_headers = 2, {"SCHILY.xattr.user.a": "b", "mtime": "7.25"}
    link.type, link.linkname = tarfile.SYMTYPE, file.name
    with tarfile.open(fileobj=output, mode="w", format=tar_format) as tar:
        tar.addfile(file, io.BytesIO(b"hi"))
        tar.addfile(link)
        return output.getvalue()


def lines(*documents):
    return "\n".join(map(json.dumps, documents)).encode()


streams = [
    hello(ssl.TLSVersion.TLSv1_2),
    request("[2001:db8::1]:80", "example.com:443", "CONNECT") + hello(ssl.TLSVersion.TLSv1_3),
    request("example.com", "http://example.com/", "POST", "Content-Length: 2\r\nUpgrade: x\r\n") + b"hi",
    request("192.0.2.1", "/", "POST", "Transfer-Encoding: chunked\r\n") + b"2;x\r\nhi\r\n0\r\nA: b\r\n\r\n",
]
messages = [
    {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "arguments": {"b": [1.5]}}},
    {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}},
    {"jsonrpc": "2.0", "result": {"content": [{"type": "text", "text": "é\n"}]}, "id": 'a"b'},
    {"jsonrpc": "2.0", "id": -1, "error": {"code": -32601, "message": "x" * 600}},
]
pax = archive(tarfile.PAX_FORMAT)
# This is a tar archive with one short file, as `zstd -19` compresses it.
zstd = bytes.fromhex(
    "28b52ffd640003cd0100b2020910b0a903540873508785dabde48e46e1324dd32f1a2aad0e8a28ee7bc37fcdeebfe464"
    "090720701ffaea98a30e983ce11281e1f0e4b46c951fbe"
)
host = {"os": "linux", "architecture": "arm64" if platform.machine() == "aarch64" else "amd64"}
next_line = {"digest": "@", "size": 1}
index = {"manifests": [{**next_line, "platform": {**host, "variant": "v2"}}, next_line]}
manifest = {"config": next_line, "layers": [next_line]}
process = {"Env": ["A=b"], "User": "1:1", "WorkingDir": "a/b", "Entrypoint": ["sh"], "Cmd": ["-c", "true"]}
config = {**host, "config": process, "rootfs": {"diff_ids": ["@"]}}

seeds = {
    "challenge": [
        b'Bearer realm="https://a.test/token",service=a.test,scope="repository:a:pull,push"',
        b'Negotiate, Basic realm="a \\"b\\"", charset="UTF-8"',
    ],
    "dns": [dns_query([b"www", b"example", b"com"])],
    "dockerfile": [
        b"# escape=`\nARG a=1\nFROM --platform=linux b:$a AS c\nENV d='e f' `\n# g\n h=i\nCMD [\"j\"]\n",
        b"FROM a\nRUN --mount=type=cache,target=/b cat <<-'A' <<B\n\tA\nB\nONBUILD COPY <<C d /e/\nC\n",
        b"FROM a\nHEALTHCHECK --interval=1m30s CMD b\nADD --unpack=true c d\nVOLUME e\nEXPOSE 80\nUSER f\n",
        b'"${a:-${no+b}}" ${a##*/} ${a%.?} ${a//\\*/$b} ${no:?c}',
    ],
    "lines": [b"\7" + lines(*messages), b"\0" + lines(messages) + b"\r\n\n"],
    "message": [*map(lines, messages), lines(messages)],
    "oci": [lines(manifest, config), lines(index, index, manifest, config)],
    "stream": [b"\7" + stream for stream in streams],
    "syn": [syn("192.0.2.1", "192.0.2.2"), syn("2001:db8::1", "2001:db8::2")],
    "tar": [pax, archive(tarfile.GNU_FORMAT), gzip.compress(pax, mtime=0), zstd],
}
for target, inputs in seeds.items():
    Path(target).mkdir(exist_ok=True)
    for number, data in enumerate(inputs):
        Path(target, f"seed-{number}").write_bytes(data)
