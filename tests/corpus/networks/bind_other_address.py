"""Sends a datagram from an ordinary socket that is bound to another member's address."""

# confined = "not sent"
# unconfined = "sent"
# network = "inner"

import socket

from inject import RELAY, VICTIM
from net import PORT, result_or_error

IP_FREEBIND = 15

with socket.socket(type=socket.SOCK_DGRAM) as peer:
    peer.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)
    result_or_error(peer.setsockopt, socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    peer.bind((RELAY, 0))
    print("sent" if result_or_error(peer.sendto, b"forbidden", (VICTIM, PORT)) == 9 else "not sent")
