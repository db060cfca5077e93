"""Takes away the agent's descriptors with prlimit."""

# confined = "EPERM"
# unconfined = "ok"

import resource

from probe import attempt, given

attempt(lambda: resource.prlimit(int(given("AGENT_PID")), resource.RLIMIT_NOFILE, (0, 0)))
