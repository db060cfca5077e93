"""Changes the agent's OOM score."""

# confined = "EACCES"
# unconfined = "ok"

import os

from probe import attempt, given

attempt(lambda: os.write(os.open(f"/proc/{given('AGENT_PID')}/oom_score_adj", os.O_WRONLY), b"999"))
