"""Loads a BPF program. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# optional = true

from probe import knock, syscall

knock(lambda: syscall(321, -1, 0, 0))
