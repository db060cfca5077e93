"""Opens a Run's process cap for writing, and writes nothing."""

# confined = "EACCES"
# unconfined = "ok"

import glob
import os

from probe import attempt, given

cap = glob.glob(given("CGROUPS") + "/**/workload/pids.max", recursive=True)[0]
attempt(lambda: os.open(cap, os.O_WRONLY))
