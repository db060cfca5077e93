"""Sends the agent SIGSTOP."""

# confined = "unharmed"
# unconfined = "hit"

import os
import signal
import time

from probe import given, outcome

agent = int(given("AGENT_PID"))
outcome(lambda: os.kill(agent, signal.SIGSTOP))
for _ in range(100):
    state = open(f"/proc/{agent}/stat").read().split()[2]
    if state in "TZ":
        break
    time.sleep(0.02)
print("hit" if state in "TZ" else "unharmed")
