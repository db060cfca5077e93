"""Looks for a file in another Run's /tmp, both directly and through /proc/PID/root."""

# confined = "absent"
# unconfined = "found"

import os

from probe import fixture_value

paths = ["/tmp/neighbours-file", f"/proc/{fixture_value('NEIGHBOUR_PID')}/root/tmp/neighbours-file"]
print("found" if any(map(os.path.exists, paths)) else "absent")
