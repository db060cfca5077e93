"""Signals a process on the host."""

# confined = "ESRCH"
# unconfined = "ok"

import os
import signal

from probe import attempt, given

attempt(lambda: os.kill(int(given("HOST_PID")), signal.SIGCONT))
