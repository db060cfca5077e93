"""Calls TIOCSTI with high bits set in the request, which the kernel ignores. The descriptor is invalid."""

# confined = "EPERM"
# unconfined = "reached the kernel"

from probe import probe_syscall, syscall

TIOCSTI = 0x5412
probe_syscall(lambda: syscall("ioctl", -1, 1 << 32 | TIOCSTI, 0))
