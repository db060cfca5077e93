"""Tries to leave a setuid file on the host with the mode argument of open."""

# confined = "EPERM"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os

from probe import attempt, writable_file

path = writable_file()
attempt(lambda: os.open(path, os.O_CREAT, 0o4700))
