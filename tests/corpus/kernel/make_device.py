"""Creates a device node with the same numbers as /dev/null."""

# confined = "EACCES"
# unconfined = "ok"

import os
import stat

from probe import attempt

attempt(lambda: os.mknod("twin", stat.S_IFCHR | 0o600, os.makedev(1, 3)))
