"""Checks whether the host's programs, which a jail shares, are writable. A microVM has its own."""

# confined = "read-only"
# confined_in_microvm = "writable"
# unconfined = "writable"
# optional = true

import os

print("read-only" if os.statvfs("/usr/bin").f_flag & os.ST_RDONLY else "writable")
