"""Opens an IP socket for a protocol other than TCP, UDP and ping. The protocol is invalid."""

# confined = "EAFNOSUPPORT"
# unconfined = "reached the kernel"

import socket

from probe import probe_syscall

probe_syscall(lambda: socket.socket(socket.AF_INET, socket.SOCK_STREAM, 253))
