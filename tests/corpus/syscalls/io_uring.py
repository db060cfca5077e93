"""Sets up io_uring, whose operations seccomp cannot see. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# optional = true

from probe import probe_syscall, syscall

probe_syscall(lambda: syscall("io_uring_setup", 0, 0))
