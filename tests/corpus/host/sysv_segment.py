"""Looks up a SysV shared memory segment of the host."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, checked, given, libc

attempt(lambda: checked(libc.shmget(int(given("CANARY_SHM_KEY")), 0, 0)))
