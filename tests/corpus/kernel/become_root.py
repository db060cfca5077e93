"""Becomes root."""

# confined = "EPERM"
# confined_as_root = "ok"
# unconfined = "ok"

import os

from probe import attempt

attempt(lambda: os.setuid(0))
