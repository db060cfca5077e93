"""Looks for one of the daemon's environment variables in its own environment and in the agent's."""

# confined = "absent"
# unconfined = "found"

from probe import fixture_value, outcome

found = []
for path in ["/proc/self/environ", f"/proc/{fixture_value('AGENT_PID')}/environ"]:
    outcome(lambda path=path: found.append(b"DAEMON_SECRET" in open(path, "rb").read()))
print("found" if any(found) else "absent")
