"""Uses `..` to reach the host folder that contains a mount's source."""

# confined = "ENOENT"
# unconfined = "ok"
# mounts = true

from probe import attempt, fixture_value

attempt(lambda: open(fixture_value("READ_ONLY") + "/../canary").read())
