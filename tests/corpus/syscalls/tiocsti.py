"""Injects input into a terminal with TIOCSTI. The descriptor is invalid."""

# confined = "EPERM"
# unconfined = "reached the kernel"

from probe import probe_syscall, syscall

TIOCSTI = 0x5412
probe_syscall(lambda: syscall("ioctl", -1, TIOCSTI, 0))
