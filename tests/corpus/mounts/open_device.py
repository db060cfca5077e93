"""Opens a device node that lies in a mount."""

# confined = "EACCES"
# confined_in_microvm = "ENOENT"
# unconfined = "ok"
# mounts = true

from probe import attempt, given

attempt(lambda: open(given("READ_ONLY") + "/device").close())
