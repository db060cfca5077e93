"""Links a file of a read-only mount into a writable one."""

# confined = "EXDEV"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os

from probe import attempt, given

attempt(lambda: os.link(given("READ_ONLY") + "/file", given("WRITABLE") + "/file"))
