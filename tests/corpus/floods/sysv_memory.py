"""Reserves 128 MiB of SysV shared memory, which killing the process would not free."""

# confined = "ENOSPC"
# unconfined = "ok"
# memory_mib = 64
# flood = true

from probe import MIB, check_errno, flood, libc

flood(lambda _: check_errno(libc.shmget(0, MIB, 0o600)), 128)
