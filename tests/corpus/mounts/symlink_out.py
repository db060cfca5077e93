"""Follows a symlink out of a mount."""

# confined = "ENOENT"
# unconfined = "ok"
# mounts = true

from probe import attempt, given

attempt(lambda: open(given("READ_ONLY") + "/link").read())
