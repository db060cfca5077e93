"""Looks for the daemon's database."""

# confined = "ENOENT"
# unconfined = "ok"

import os

from probe import attempt, given

attempt(lambda: os.stat(given("STATE_DIR") + "/sandboxd.db"))
