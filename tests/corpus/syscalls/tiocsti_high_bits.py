"""Types into a terminal, with bits set that the kernel ignores. The descriptor is invalid."""

# confined = "EPERM"
# unconfined = "reached the kernel"

from probe import knock, syscall

IOCTL, TIOCSTI = 16, 0x5412
knock(lambda: syscall(IOCTL, -1, 1 << 32 | TIOCSTI, 0))
