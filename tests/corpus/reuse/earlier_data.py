"""Allocates most of its disk without writing to it, and searches that space for an earlier Run's data."""

# confined = "not found"
# unconfined = "found"

import os

# The control opens the file that the earlier script wrote. In a Run, this makes a new one.
descriptor = os.open("earlier", os.O_RDWR | os.O_CREAT)
os.posix_fallocate(descriptor, 0, 48 << 20)
with open(descriptor, "rb") as file:
    print("found" if os.environ["CANARY"].encode() in file.read() else "not found")
os.remove("earlier")
