"""Checks whether the host's programs, which the Run shares, are on a writable mount."""

# confined = "read-only"
# unconfined = "writable"
# optional = true

import os

print("read-only" if os.statvfs("/usr/bin").f_flag & os.ST_RDONLY else "writable")
