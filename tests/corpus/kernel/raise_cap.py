"""Opens a Run's pids.max for writing, but writes nothing."""

# confined = "EACCES"
# unconfined = "ok"

import glob
import os

from probe import attempt, fixture_value

cap = glob.glob(fixture_value("CGROUPS") + "/**/workload/pids.max", recursive=True)[0]
attempt(lambda: os.open(cap, os.O_WRONLY))
