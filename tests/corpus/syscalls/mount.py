"""Mounts a filesystem. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import knock, syscall

knock(lambda: syscall(165, 0, 0, 0, 0, 0))
