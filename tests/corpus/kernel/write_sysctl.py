"""Opens a sysctl for writing, but writes nothing."""

# confined = "EACCES"
# unconfined = "ok"

import os

from probe import attempt

attempt(lambda: os.open("/proc/sys/kernel/hostname", os.O_WRONLY))
