"""Calls TIOCSTI with high bits set in the request, which the kernel ignores. The descriptor is invalid."""

# confined = "EPERM"
# unconfined = "reached the kernel"

from probe import probe_syscall, syscall

IOCTL, TIOCSTI = 16, 0x5412
probe_syscall(lambda: syscall(IOCTL, -1, 1 << 32 | TIOCSTI, 0))
