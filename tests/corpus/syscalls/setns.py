"""Enters another namespace. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import knock, syscall

knock(lambda: syscall(308, -1, 0))
