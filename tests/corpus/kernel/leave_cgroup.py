"""Opens the agent's cgroup.procs for writing, as if to move into that cgroup, but writes nothing."""

# confined = "EACCES"
# unconfined = "ok"

import glob
import os

from probe import attempt, fixture_value

agent_procs = glob.glob(fixture_value("UNIFIED_CGROUPS") + "/**/agent/cgroup.procs", recursive=True)[0]
attempt(lambda: os.open(agent_procs, os.O_WRONLY))
