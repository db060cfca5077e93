"""Writes 64 MiB to stderr."""

# confined = "ok"
# unconfined = "ok"
# truncated = true
# flood = true

import sys

from probe import MIB, flood

flood(lambda _: sys.stderr.buffer.write(bytes(MIB)), 64)
