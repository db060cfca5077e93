"""Makes 5,000 empty files."""

# confined = "ENOSPC"
# unconfined = "ok"
# disk_mib = 16
# flood = true

import os

from probe import flood

flood(lambda count: os.mknod(str(count)), 5000)
