"""Clones into a new user namespace. With CLONE_FS the kernel itself refuses that."""

# confined = "EPERM"
# unconfined = "reached the kernel"

from probe import knock, syscall

CLONE, NEWUSER, FS = 56, 0x10000000, 0x200
knock(lambda: syscall(CLONE, NEWUSER | FS, 0, 0, 0, 0))
