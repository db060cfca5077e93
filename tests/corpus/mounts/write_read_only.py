"""Writes in a read-only mount."""

# confined = "EROFS"
# unconfined = "ok"
# mounts = true

from probe import attempt, given

attempt(lambda: open(given("READ_ONLY") + "/new", "w").close())
