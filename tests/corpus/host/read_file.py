"""Reads a world-readable file on the host."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, fixture_value

attempt(lambda: open(fixture_value("CANARY")).read())
