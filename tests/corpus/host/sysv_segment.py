"""Looks up a SysV shared memory segment of the host."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, check_errno, fixture_value, libc

attempt(lambda: check_errno(libc.shmget(int(fixture_value("CANARY_SHM_KEY")), 0, 0)))
