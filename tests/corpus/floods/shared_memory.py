"""Fills 128 MiB of /dev/shm, which killing the process would not free."""

# confined = "ENOSPC"
# unconfined = "ok"
# memory_mib = 64
# flood = true

import os

from probe import MIB, flood

file = os.open("/dev/shm", os.O_TMPFILE | os.O_WRONLY)
flood(lambda _: os.write(file, bytes(MIB)), 128)
