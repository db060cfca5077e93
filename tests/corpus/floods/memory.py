"""Fills 256 MiB of memory."""

# confined = ""
# unconfined = "ok"
# ending = "out_of_memory"
# memory_mib = 64
# flood = true

from probe import MIB, hold_flood

kept = b"x" * (40 * MIB)
hold_flood()
kept = [kept, b"x" * (216 * MIB)]
print("ok")
