"""Calls splice and sendfile, which can lock a pipe that the agent reads. The descriptors are invalid."""

# confined = "EINVAL EINVAL"
# unconfined = "EBADF EBADF"

from probe import outcome, syscall

splice = outcome(lambda: syscall("splice", -1, 0, -1, 0, 1, 0))
sendfile = outcome(lambda: syscall("sendfile", -1, -1, 0, 1))
print(splice, sendfile)
