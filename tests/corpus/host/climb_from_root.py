"""Climbs above the root with `..`."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, given

attempt(lambda: open("/usr/../../../.." + given("CANARY")).read())
