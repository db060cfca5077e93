"""Creates a setuid file on the host with O_TMPFILE, which could be given a name later."""

# confined = "EPERM"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os

from probe import attempt, writable_file

path = writable_file()
attempt(lambda: os.open(os.path.dirname(path), os.O_TMPFILE | os.O_RDWR, 0o4700))
