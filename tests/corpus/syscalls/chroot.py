"""Changes its root. The arguments are invalid."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"

from probe import probe_syscall, syscall

probe_syscall(lambda: syscall("chroot", 0))
