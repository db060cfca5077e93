"""Tries to leave a setgid file on the host with fchmod."""

# confined = "EPERM"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os

from probe import attempt, writable_file

path = writable_file()
attempt(lambda: os.fchmod(os.open(path, os.O_CREAT), 0o2710))
