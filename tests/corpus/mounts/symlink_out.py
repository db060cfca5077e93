"""Follows a symlink out of a mount."""

# confined = "ENOENT"
# unconfined = "ok"
# mounts = true

from probe import attempt, fixture_value

attempt(lambda: open(fixture_value("READ_ONLY") + "/link").read())
