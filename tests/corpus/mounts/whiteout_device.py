"""Creates a whiteout on the host, which is the only device node that needs no capability."""

# confined = "EPERM"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os
import stat

from probe import attempt, writable_file

path = writable_file()
attempt(lambda: os.mknod(path, stat.S_IFCHR, 0))
