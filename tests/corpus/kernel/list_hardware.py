"""Lists the host's block devices in /sys."""

# confined = "ENOENT"
# unconfined = "ok"

import os

from probe import attempt

attempt(lambda: os.listdir("/sys/block"))
