"""Writes 256 MiB to a memfd, whose memory is not in any process's address space."""

# confined = ""
# unconfined = "ok"
# ending = "out_of_memory"
# memory_mib = 64
# flood = true

import os

from probe import MIB, hold_flood

file = os.memfd_create("flood")
for count in range(256):
    os.write(file, bytes(MIB))
    if count == 40:
        hold_flood()
print("ok")
