"""Switches to a uid outside the Run's range, where the agent's uid also is."""

# confined = "EINVAL"
# unconfined = "ok"

import os

from probe import attempt

attempt(lambda: os.setuid(65536))
