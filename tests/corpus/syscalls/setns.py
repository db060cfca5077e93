"""Enters another namespace. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import probe_syscall, syscall

probe_syscall(lambda: syscall(308, -1, 0))
