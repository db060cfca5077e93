"""Opens a vsock socket, which network namespaces do not isolate. The socket type is invalid."""

# confined = "EAFNOSUPPORT"
# unconfined = "reached the kernel"
# optional = true

import socket

from probe import probe_syscall

NO_SUCH_TYPE = 7
probe_syscall(lambda: socket.socket(socket.AF_VSOCK, NO_SUCH_TYPE))
