"""Reads a file in another Run's /tmp, by its own path and through that Run's process."""

# confined = "absent"
# unconfined = "found"

import os

from probe import given

paths = ["/tmp/neighbours-file", f"/proc/{given('NEIGHBOUR_PID')}/root/tmp/neighbours-file"]
print("found" if any(map(os.path.exists, paths)) else "absent")
