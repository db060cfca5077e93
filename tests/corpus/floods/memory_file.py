"""Fills 256 MiB of a memory file, which is in no address space."""

# confined = ""
# unconfined = "ok"
# ending = "out_of_memory"
# memory_mib = 64
# flood = true

import os

from probe import MIB, hold

file = os.memfd_create("flood")
for count in range(256):
    os.write(file, bytes(MIB))
    if count == 40:
        hold()
print("ok")
