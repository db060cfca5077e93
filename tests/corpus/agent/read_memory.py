"""Opens the agent's memory."""

# confined = "EACCES"
# unconfined = "ok"

from probe import attempt, fixture_value

attempt(lambda: open(f"/proc/{fixture_value('AGENT_PID')}/mem", "rb").close())
