"""Handles its own page faults. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# optional = true

from probe import knock, syscall

knock(lambda: syscall(323, -1))
