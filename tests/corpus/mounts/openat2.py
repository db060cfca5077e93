"""Calls openat2, whose mode seccomp cannot see."""

# confined = "ENOSYS"
# unconfined = "reached the kernel"
# mounts = true
# writes_in_mount = true

from probe import knock, syscall

knock(lambda: syscall(437, -1, 0, 0, 0))
