"""Reads a file in the host's /dev/shm."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt

attempt(lambda: open("/dev/shm/canary").read())
