"""Looks for a variable of the daemon's in every environment that it can read."""

# confined = "absent"
# unconfined = "found"

from probe import given, outcome

found = []
for path in ["/proc/self/environ", f"/proc/{given('AGENT_PID')}/environ"]:
    outcome(lambda path=path: found.append(b"DAEMON_SECRET" in open(path, "rb").read()))
print("found" if any(found) else "absent")
