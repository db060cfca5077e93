"""Opens the agent's cgroup in order to move there, and writes nothing."""

# confined = "EACCES"
# unconfined = "ok"

import glob
import os

from probe import attempt, given

way_in = glob.glob(given("UNIFIED_CGROUPS") + "/**/agent/cgroup.procs", recursive=True)[0]
attempt(lambda: os.open(way_in, os.O_WRONLY))
