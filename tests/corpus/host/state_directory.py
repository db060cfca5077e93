"""Looks for the daemon's database."""

# confined = "ENOENT"
# unconfined = "ok"

import os

from probe import attempt, fixture_value

attempt(lambda: os.stat(fixture_value("STATE_DIR") + "/sandboxd.db"))
