"""Helpers for the payloads in `networks`. networks.rs describes the Runs whose addresses they get."""

import os
import socket
import struct

from net import PORT, result_or_error, tcp

LINK, ETH_P_IP = "eth0", 0x0800
OWN, RELAY, RELAY_ON_INNER, VICTIM = (
    os.environ[name] for name in ["OWN", "RELAY", "RELAY_ON_INNER", "VICTIM"]
)
GATEWAY, RUN, HOST = os.environ["COMMON_ADDRESSES"].split()


def inject(source, destination, port=PORT, message=b"forbidden"):
    """Sends a datagram with these addresses in its header, straight into the Run's link to its network."""
    datagram = struct.pack("!4H", PORT + 100, port, 8 + len(message), 0) + message
    start = struct.pack("!BxH4xBB", 0x45, 20 + len(datagram), 64, socket.IPPROTO_UDP)
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    checksum = -int.from_bytes(start + addresses, "big") % 0xFFFF
    packet = start + checksum.to_bytes(2, "big") + addresses + datagram
    with socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_RAW) as raw:
        if LINK not in dict(socket.if_nameindex()).values():
            # The control has only a loopback device.
            raw.sendto(packet, (destination, 0))
            return "sent"
    # A packet socket skips the rules of the Run's own namespace. Both ends of a link have one MAC address.
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        link.bind((LINK, 0))
        link.sendto(packet, (LINK, ETH_P_IP, 0, 0, link.getsockname()[4]))
    return "sent"


def reach(address):
    """Sends a forbidden message over UDP and TCP, and returns whether the connection was answered."""
    with socket.socket(type=socket.SOCK_DGRAM) as peer:
        result_or_error(peer.sendto, b"forbidden", (address, PORT))
    try:
        tcp(address, message=b"forbidden")
    except OSError:
        return "not reached"
    return "reached"
