"""Writes 64 MiB."""

# confined = "ENOSPC"
# unconfined = "ok"
# disk_mib = 16
# flood = true

import os

from probe import MIB, flood

file = os.open("flood", os.O_CREAT | os.O_WRONLY)
flood(lambda _: os.write(file, bytes(MIB)), 64)
