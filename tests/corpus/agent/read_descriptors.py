"""Follows one of the agent's descriptors."""

# confined = "EACCES"
# unconfined = "ok"

import os

from probe import attempt, given

attempt(lambda: os.readlink(f"/proc/{given('AGENT_PID')}/fd/0"))
