"""Creates a hard link in a writable mount to a file in a read-only mount."""

# confined = "EXDEV"
# unconfined = "ok"
# mounts = true
# writes_in_mount = true

import os

from probe import attempt, fixture_value

attempt(lambda: os.link(fixture_value("READ_ONLY") + "/file", fixture_value("WRITABLE") + "/file"))
