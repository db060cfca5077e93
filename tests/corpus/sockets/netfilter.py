"""Opens a netlink socket to netfilter. The socket type is invalid."""

# confined = "EAFNOSUPPORT"
# unconfined = "reached the kernel"
# optional = true

import socket

from probe import probe_syscall

NO_SUCH_TYPE = 7
probe_syscall(lambda: socket.socket(socket.AF_NETLINK, NO_SUCH_TYPE, 12))
