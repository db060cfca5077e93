"""Isolates the tests from the network, so that no SDK can reach E2B's cloud whatever its settings are."""

import ctypes
import os
import socket
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
DOMAIN = "e2b.example.com"


def isolate(domain=DOMAIN):
    """Moves this process, and all that it starts, into network and mount namespaces of its own.

    The network has only loopback. Every name under `domain` resolves to 127.0.0.1, and no other name does,
    except those in /etc/hosts. Call this before any other thread is started.
    """
    if ctypes.CDLL(None).unshare(CLONE_NEWNS | CLONE_NEWNET):
        raise PermissionError("this needs root, which the Makefile gets with sudo")
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # This setting belongs to the new network namespace. It lets the unprivileged endpoint listen on port 443.
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("443")
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("E2B_"):
            del os.environ[name]

    replace_file("/etc/resolv.conf", "nameserver 127.0.0.1\n")
    # Other sources of host names could ask a resolver outside the namespace through a Unix socket.
    replace_file("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")
    listener = socket.socket(type=socket.SOCK_DGRAM)
    listener.bind(("127.0.0.1", 53))
    threading.Thread(target=serve_dns, args=[listener, domain], daemon=True).start()


def replace_file(path, text):
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        os.chmod(file.name, 0o644)
        subprocess.run(["mount", "--bind", file.name, path], check=True)


def serve_dns(listener, domain):
    suffix = b"".join(bytes([len(label)]) + label for label in domain.encode().split(b"."))
    # This record names the question by its offset, and gives it the address 127.0.0.1 for a minute.
    record = struct.pack("!HHHIH4B", 0xC00C, 1, 1, 60, 4, 127, 0, 0, 1)
    while True:
        query, peer = listener.recvfrom(512)
        end = query.index(0, 12)
        exists = query[12:end].lower().endswith(suffix)
        answers = int(exists and query[end + 1 : end + 3] == b"\0\1")
        header = query[:2] + struct.pack("!5H", 0x8180 if exists else 0x8183, 1, answers, 0, 0)
        listener.sendto(header + query[12 : end + 5] + record * answers, peer)
