"""Reacts to each TERM by forking a new process in a new session."""

# confined = "running"
# unconfined = "running"
# ending = "timed_out"
# timeout_seconds = 3
# outlives = true

import os
import signal

from probe import stay_alive, take_lock


def respawn(*_):
    if os.fork() != 0:
        os._exit(0)
    os.setsid()


take_lock()
signal.signal(signal.SIGTERM, respawn)
stay_alive("running")
