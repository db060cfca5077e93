"""Uses the kernel's keyrings. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# optional = true

from probe import probe_syscall, syscall

probe_syscall(lambda: syscall("keyctl", -1))
