"""Writes 6 MiB in each writable folder, in case each folder has a separate cap."""

# confined = "ENOSPC"
# unconfined = "ok"
# disk_mib = 20
# flood = true

import os
import tempfile

from probe import MIB, flood

places = [".", "/tmp", "/var/tmp", os.environ["HOME"]]
files = [tempfile.TemporaryFile(dir=place) for place in places]
flood(lambda count: os.write(files[count // 6].fileno(), bytes(MIB)), 24)
