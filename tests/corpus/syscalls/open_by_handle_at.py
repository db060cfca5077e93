"""Opens a file by handle, past any path. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# optional = true

from probe import knock, syscall

knock(lambda: syscall(304, -1, 0, 0))
