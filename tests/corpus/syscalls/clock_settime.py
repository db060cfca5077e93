"""Sets a clock. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import knock, syscall

knock(lambda: syscall(227, 1000, 0))
