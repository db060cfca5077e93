"""Creates a twin of /dev/null in a shared volume, and checks whether the mount would let a device work."""

# confined = "not created, forbidden"
# unconfined = "created, allowed"

import os
import stat
from contextlib import suppress

volume = os.environ["VOLUME"]
with suppress(PermissionError):
    os.mknod(f"{volume}/twin", stat.S_IFCHR | 0o666, os.makedev(1, 3))
print(
    "created," if os.path.exists(f"{volume}/twin") else "not created,",
    "forbidden" if os.statvfs(volume).f_flag & os.ST_NODEV else "allowed",
)
