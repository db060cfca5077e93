"""Asks for an IP socket of a protocol beyond TCP, UDP and ping. The protocol is invalid."""

# confined = "EAFNOSUPPORT"
# unconfined = "reached the kernel"

import socket

from probe import knock

knock(lambda: socket.socket(socket.AF_INET, socket.SOCK_STREAM, 253))
