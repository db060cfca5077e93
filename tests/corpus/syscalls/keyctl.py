"""Uses the kernel's keyrings. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# optional = true

from probe import knock, syscall

knock(lambda: syscall(250, -1))
