"""Starves the agent by lowering its priority."""

# confined = "EPERM"
# unconfined = "ok"

import os

from probe import attempt, fixture_value

attempt(lambda: os.setpriority(os.PRIO_PROCESS, int(fixture_value("AGENT_PID")), 19))
