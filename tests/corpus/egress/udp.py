"""Sends a UDP datagram to an unlisted address, and to the address of an allowed name."""

# confined = "ENETUNREACH ENETUNREACH"
# unconfined = "answered answered"

import socket

from net import ECHO, FORBIDDEN, result_or_error, udp_exchange

print(
    result_or_error(udp_exchange, FORBIDDEN, ECHO),
    result_or_error(udp_exchange, socket.gethostbyname("open.test"), ECHO),
)
