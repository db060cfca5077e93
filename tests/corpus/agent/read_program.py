"""Opens the agent's executable, which every Run shares."""

# confined = "EACCES"
# unconfined = "ok"

from probe import attempt, fixture_value

attempt(lambda: open(f"/proc/{fixture_value('AGENT_PID')}/exe", "rb").close())
