"""Writes 6 MiB in each writable folder, in case each folder has a separate cap."""

# confined = "ENOSPC"
# unconfined = "ok"
# disk_mib = 20
# flood = true

import os

from probe import MIB, flood

places = [".", "/tmp", "/var/tmp", os.environ["HOME"]]
files = [os.open(place, os.O_TMPFILE | os.O_WRONLY) for place in places[:3]]
files.append(os.open(places[3] + "/flood", os.O_CREAT | os.O_WRONLY))
flood(lambda count: os.write(files[count // 6], bytes(MIB)), 24)
