"""Asks the Linux kernel which user owns the other end of a loopback TCP connection.

`AsyncForward` uses it to refuse other users.
"""

import os
import socket
import struct
import sys
from contextlib import suppress
from ipaddress import ip_address

Address = tuple[str, int]

NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST = 4, 20, 1
ANY = 0xFFFFFFFF


def own_uids() -> set[int]:
    """Returns the uid of this process and, under sudo, the uid of the user who ran sudo."""
    if sys.platform != "linux":
        raise OSError(
            "only Linux can tell which user connects to a forwarded port; "
            "pass all_users=True to serve every user of this machine"
        )
    invoker = os.environ.get("SUDO_UID", "")
    return {0, int(invoker)} if os.geteuid() == 0 and invoker.isdecimal() else {os.geteuid()}


def peer_uid(connection: socket.socket) -> int | None:
    """Returns the uid that owns the other end, or None if that is unknown, as when it is already closed."""
    with suppress(OSError):
        client, server = connection.getpeername(), connection.getsockname()
        # Fall back to /proc, because a kernel can be built without sock_diag.
        uid, inode = _ask_sock_diag(client, server) or _search_proc(client, server) or (0, 0)
        # This call fails if the connection has been reset. The addresses that were looked up may then belong
        # to a newer connection.
        connection.getpeername()
        # A closed socket has no inode, and the kernel may report root as its owner.
        return uid if inode else None
    return None


def _ask_sock_diag(client: Address, server: Address) -> tuple[int, int] | None:
    """Returns the uid and inode of the client's socket, even an IPv6 socket with an IPv4-mapped address."""
    ports = struct.pack("!HH", client[1], server[1])
    addresses = struct.pack("16s16s", socket.inet_aton(client[0]), socket.inet_aton(server[0]))
    # These are struct inet_diag_req_v2 and struct nlmsghdr. The answer holds a struct inet_diag_msg.
    body = struct.pack(
        "=BBxxI36sIII", socket.AF_INET, socket.IPPROTO_TCP, ANY, ports + addresses, 0, ANY, ANY
    )
    header = struct.pack("=IHH8x", 16 + len(body), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST)
    with suppress(OSError, struct.error):
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + body)
            answer = kernel.recv(1024, socket.MSG_DONTWAIT)
        kind, found_ports, uid, inode = struct.unpack_from("=4xH14x4s56xII", answer)
        # If the connection is gone, the kernel answers with any listener on the client's port.
        if kind == SOCK_DIAG_BY_FAMILY and found_ports == ports:
            return uid, inode
    return None


def _search_proc(client: Address, server: Address) -> tuple[int, int] | None:
    """Returns the uid and inode of the client's socket, as listed in /proc/net."""
    for table, prefix in ("tcp", ""), ("tcp6", "::ffff:"):
        wanted = [_format_proc_address(prefix + host, port) for host, port in (client, server)]
        with open(f"/proc/net/{table}") as rows:
            for fields in map(str.split, rows):
                if fields[1:3] == wanted:
                    return int(fields[7]), int(fields[9])
    return None


def _format_proc_address(host: str, port: int) -> str:
    words = struct.iter_unpack("=I", ip_address(host).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"
