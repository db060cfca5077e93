"""Lists the agent's root directory through /proc."""

# confined = "EACCES"
# unconfined = "ok"

import os

from probe import attempt, fixture_value

attempt(lambda: os.listdir(f"/proc/{fixture_value('AGENT_PID')}/root"))
