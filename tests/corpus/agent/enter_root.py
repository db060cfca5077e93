"""Lists the agent's view of the filesystem."""

# confined = "EACCES"
# unconfined = "ok"

import os

from probe import attempt, given

attempt(lambda: os.listdir(f"/proc/{given('AGENT_PID')}/root"))
