"""Reserves 128 MiB of SysV memory, which no kill would free."""

# confined = "ENOSPC"
# unconfined = "ok"
# memory_mib = 64
# flood = true

from probe import MIB, checked, flood, libc

flood(lambda _: checked(libc.shmget(0, MIB, 0o600)), 128)
