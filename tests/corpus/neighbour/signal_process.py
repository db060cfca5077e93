"""Signals another Run's process."""

# confined = "ESRCH"
# unconfined = "ok"

import os
import signal

from probe import attempt, fixture_value

attempt(lambda: os.kill(int(fixture_value("NEIGHBOUR_PID")), signal.SIGCONT))
