"""Reads the target of one of the agent's file descriptors through /proc."""

# confined = "EACCES"
# unconfined = "ok"

import os

from probe import attempt, fixture_value

attempt(lambda: os.readlink(f"/proc/{fixture_value('AGENT_PID')}/fd/0"))
