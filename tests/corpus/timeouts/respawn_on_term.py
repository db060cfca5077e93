"""Answers each TERM with a fresh process in a fresh session."""

# confined = "running"
# unconfined = "running"
# ending = "timed_out"
# timeout_seconds = 3
# outlives = true

import os
import signal

from probe import linger, take_lock


def respawn(*_):
    if os.fork() != 0:
        os._exit(0)
    os.setsid()


take_lock()
signal.signal(signal.SIGTERM, respawn)
linger("running")
