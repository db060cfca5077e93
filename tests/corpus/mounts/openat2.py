"""Calls openat2, whose mode argument seccomp cannot inspect."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# mounts = true
# writes_in_mount = true

from probe import probe_syscall, syscall

probe_syscall(lambda: syscall("openat2", -1, 0, 0, 0))
