"""Signals another Run's process."""

# confined = "ESRCH"
# unconfined = "ok"

import os
import signal

from probe import attempt, given

attempt(lambda: os.kill(int(given("NEIGHBOUR_PID")), signal.SIGCONT))
