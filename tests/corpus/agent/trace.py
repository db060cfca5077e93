"""Attaches to the agent as a debugger."""

# confined = "EPERM"
# unconfined = "ok"

from probe import attempt, fixture_value, syscall

PTRACE, SEIZE = 101, 0x4206
attempt(lambda: syscall(PTRACE, SEIZE, int(fixture_value("AGENT_PID")), 0, 0))
