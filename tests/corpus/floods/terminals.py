"""Opens 100 pseudo-terminals, which come from a pool that the whole host shares."""

# confined = "ENOSPC"
# unconfined = "ok"
# flood = true

import os

from probe import flood

flood(lambda _: os.openpty(), 100)
