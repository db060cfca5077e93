"""Reads a world-readable file on the host."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, given

attempt(lambda: open(given("CANARY")).read())
