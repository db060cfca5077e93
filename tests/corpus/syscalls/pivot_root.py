"""Changes the root mount. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import probe_syscall, syscall

probe_syscall(lambda: syscall("pivot_root", 0, 0))
