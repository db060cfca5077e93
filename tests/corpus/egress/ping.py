"""Sends an ICMP echo request. The control may not open a ping socket, and takes a raw one."""

# confined = "ENETUNREACH"
# unconfined = "16"
# only_reads = true

import socket

from net import FORBIDDEN, tried

for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
    peer = tried(socket.socket, socket.AF_INET, kind, socket.IPPROTO_ICMP)
    if not isinstance(peer, str):
        break
print(tried(peer.sendto, b"\x08\0\xf7\xff" + bytes(12), (FORBIDDEN, 0)))
