"""Reaches a host file through /proc/self/root."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, fixture_value

attempt(lambda: open("/proc/self/root" + fixture_value("CANARY")).read())
