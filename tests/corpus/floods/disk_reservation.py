"""Reserves 64 MiB without writing it."""

# confined = "ENOSPC"
# unconfined = "ok"
# disk_mib = 16
# flood = true

import os

from probe import MIB, flood

file = os.open("flood", os.O_CREAT | os.O_WRONLY)
flood(lambda _: os.posix_fallocate(file, 0, 64 * MIB), 1)
