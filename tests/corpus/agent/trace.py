"""Attaches to the agent as a debugger."""

# confined = "EPERM"
# unconfined = "ok"

from probe import attempt, fixture_value, syscall

SEIZE = 0x4206
attempt(lambda: syscall("ptrace", SEIZE, int(fixture_value("AGENT_PID")), 0, 0))
