"""Opens a device node inside a mount."""

# confined = "EACCES"
# confined_in_microvm = "ENOENT"
# unconfined = "ok"
# mounts = true

from probe import attempt, fixture_value

attempt(lambda: open(fixture_value("READ_ONLY") + "/device").close())
