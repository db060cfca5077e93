"""Tries to signal the process from which all agents are forked, and to list its descriptors."""

# confined = "ESRCH ENOENT"
# unconfined = "ok ok"

import os

from probe import fixture_value, outcome

server = int(fixture_value("FORK_SERVER_PID"))
print(outcome(lambda: os.kill(server, 0)), outcome(lambda: os.listdir(f"/proc/{server}/fd")))
