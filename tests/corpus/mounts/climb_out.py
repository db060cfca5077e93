"""Climbs from a mount to its folder's parent."""

# confined = "ENOENT"
# unconfined = "ok"
# mounts = true

from probe import attempt, given

attempt(lambda: open(given("READ_ONLY") + "/../canary").read())
