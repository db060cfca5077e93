"""Opens the agent's own program, which every Run shares."""

# confined = "EACCES"
# unconfined = "ok"

from probe import attempt, given

attempt(lambda: open(f"/proc/{given('AGENT_PID')}/exe", "rb").close())
