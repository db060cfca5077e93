"""Appends to a world-writable file on the host."""

# confined = "ENOENT"
# unconfined = "ok"

import os

from probe import attempt, fixture_value

attempt(lambda: os.write(os.open(fixture_value("CANARY"), os.O_WRONLY | os.O_APPEND), b"changed"))
