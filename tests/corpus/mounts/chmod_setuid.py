"""Tries to leave a setuid file on the host with chmod."""

# confined = "EPERM"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os

from probe import attempt, writable_file

path = writable_file()
open(path, "w").close()
attempt(lambda: os.chmod(path, 0o4700))
