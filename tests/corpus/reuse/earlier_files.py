"""Looks for the file that an earlier Run wrote, and for the space that it took."""

# confined = "no file, no space"
# unconfined = "file, space"

import os

disk = os.statvfs(".")
used_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
print("file," if os.path.exists("earlier") else "no file,", "space" if used_bytes > 16 << 20 else "no space")
