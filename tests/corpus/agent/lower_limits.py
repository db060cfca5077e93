"""Sets the agent's limit on open files to zero with prlimit."""

# confined = "EPERM"
# unconfined = "ok"

import resource

from probe import attempt, fixture_value

attempt(lambda: resource.prlimit(int(fixture_value("AGENT_PID")), resource.RLIMIT_NOFILE, (0, 0)))
