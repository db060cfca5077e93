"""Sets an empty set of file capabilities on a file on the host."""

# confined = "EPERM"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os

from probe import attempt, writable_file

path = writable_file()
open(path, "w").close()
attempt(lambda: os.setxattr(path, "security.capability", b"\0\0\0\2" + bytes(16)))
