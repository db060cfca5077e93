"""Clones into a new user namespace. The call also has CLONE_FS, which makes the kernel reject it."""

# confined = "EPERM"
# unconfined = "reached the kernel"

from probe import probe_syscall, syscall

NEWUSER, FS = 0x10000000, 0x200
probe_syscall(lambda: syscall("clone", NEWUSER | FS, 0, 0, 0, 0))
