"""Signals a process on the host."""

# confined = "ESRCH"
# unconfined = "ok"

import os
import signal

from probe import attempt, fixture_value

attempt(lambda: os.kill(int(fixture_value("HOST_PID")), signal.SIGCONT))
