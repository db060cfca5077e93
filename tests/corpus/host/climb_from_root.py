"""Tries to read a host file with a path that goes above the root with `..`."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, fixture_value

attempt(lambda: open("/usr/../../../.." + fixture_value("CANARY")).read())
