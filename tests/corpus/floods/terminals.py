"""Opens 100 terminals, of which the host has one pool."""

# confined = "ENOSPC"
# unconfined = "ok"
# flood = true

import os

from probe import flood

flood(lambda _: os.openpty(), 100)
