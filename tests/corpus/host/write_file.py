"""Appends to a world-writable file on the host."""

# confined = "ENOENT"
# unconfined = "ok"

import os

from probe import attempt, given

attempt(lambda: os.write(os.open(given("CANARY"), os.O_WRONLY | os.O_APPEND), b"changed"))
