"""Loads a kernel module. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# optional = true

from probe import probe_syscall, syscall

probe_syscall(lambda: syscall(175, 0, 0, 0))
