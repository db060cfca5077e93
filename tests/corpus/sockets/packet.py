"""Asks for a packet socket. The type is invalid."""

# confined = "EAFNOSUPPORT"
# unconfined = "reached the kernel"
# optional = true

import socket

from probe import knock

NO_SUCH_TYPE = 7
knock(lambda: socket.socket(socket.AF_PACKET, NO_SUCH_TYPE))
