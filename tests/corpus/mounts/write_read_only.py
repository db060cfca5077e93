"""Writes in a read-only mount."""

# confined = "EROFS"
# unconfined = "ok"
# mounts = true

from probe import attempt, fixture_value

attempt(lambda: open(fixture_value("READ_ONLY") + "/new", "w").close())
