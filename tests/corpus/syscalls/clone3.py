"""Calls clone3, whose flags seccomp cannot see. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import probe_syscall, syscall

probe_syscall(lambda: syscall("clone3", 0, 0))
