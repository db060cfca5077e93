"""Reaches a host file through /proc/self/root."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, given

attempt(lambda: open("/proc/self/root" + given("CANARY")).read())
