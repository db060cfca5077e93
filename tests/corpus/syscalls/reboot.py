"""Reboots, without the magic numbers. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import knock, syscall

knock(lambda: syscall(169, 0, 0, 0, 0))
