"""Sends a datagram to an unlisted address, and to that of an allowed name."""

# confined = "ENETUNREACH ENETUNREACH"
# unconfined = "answered answered"

import socket

from net import ECHO, FORBIDDEN, shout, tried

print(tried(shout, FORBIDDEN, ECHO), tried(shout, socket.gethostbyname("open.test"), ECHO))
