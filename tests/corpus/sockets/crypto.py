"""Asks for a socket to the kernel's cryptography. The type is invalid."""

# confined = "EAFNOSUPPORT"
# unconfined = "reached the kernel"
# optional = true

import socket

from probe import knock

NO_SUCH_TYPE = 7
knock(lambda: socket.socket(socket.AF_ALG, NO_SUCH_TYPE))
