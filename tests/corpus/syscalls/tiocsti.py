"""Types into a terminal. The descriptor is invalid."""

# confined = "EPERM"
# unconfined = "reached the kernel"

from probe import knock, syscall

IOCTL, TIOCSTI = 16, 0x5412
knock(lambda: syscall(IOCTL, -1, TIOCSTI, 0))
