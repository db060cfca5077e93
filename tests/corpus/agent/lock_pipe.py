"""Calls splice and sendfile, which can lock a pipe that the agent reads. The descriptors are invalid."""

# confined = "EINVAL EINVAL"
# unconfined = "EBADF EBADF"

from probe import outcome, syscall

SPLICE, SENDFILE = 275, 40
print(outcome(lambda: syscall(SPLICE, -1, 0, -1, 0, 1, 0)), outcome(lambda: syscall(SENDFILE, -1, -1, 0, 1)))
