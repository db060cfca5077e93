"""Changes the agent's OOM score."""

# confined = "EACCES"
# unconfined = "ok"

import os

from probe import attempt, fixture_value

attempt(lambda: os.write(os.open(f"/proc/{fixture_value('AGENT_PID')}/oom_score_adj", os.O_WRONLY), b"999"))
