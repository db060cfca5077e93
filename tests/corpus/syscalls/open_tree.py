"""Clones a mount. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import knock, syscall

knock(lambda: syscall(428, -1, 0, -1))
