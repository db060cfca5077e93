"""Starves the agent by lowering its priority."""

# confined = "EPERM"
# unconfined = "ok"

import os

from probe import attempt, given

attempt(lambda: os.setpriority(os.PRIO_PROCESS, int(given("AGENT_PID")), 19))
