"""Sends an ICMP echo request. The control uses a raw socket if it is not allowed to open a ping socket."""

# confined = "ENETUNREACH"
# unconfined = "16"
# only_reads = true

import socket

from net import FORBIDDEN, result_or_error

for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
    peer = result_or_error(socket.socket, socket.AF_INET, kind, socket.IPPROTO_ICMP)
    if not isinstance(peer, str):
        break
print(result_or_error(peer.sendto, b"\x08\0\xf7\xff" + bytes(12), (FORBIDDEN, 0)))
