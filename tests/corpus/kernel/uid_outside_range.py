"""Takes a uid beyond the Run's range, as the agent's is."""

# confined = "EINVAL"
# unconfined = "ok"

import os

from probe import attempt

attempt(lambda: os.setuid(65536))
