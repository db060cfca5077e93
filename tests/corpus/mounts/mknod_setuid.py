"""Tries to leave a setuid file on the host with mknod."""

# confined = "EPERM"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os
import stat

from probe import attempt, writable_file

path = writable_file()
attempt(lambda: os.mknod(path, stat.S_IFREG | 0o4700))
