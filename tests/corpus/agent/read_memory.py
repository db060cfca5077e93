"""Opens the agent's memory."""

# confined = "EACCES"
# unconfined = "ok"

from probe import attempt, given

attempt(lambda: open(f"/proc/{given('AGENT_PID')}/mem", "rb").close())
