"""Leaves a child in a session of its own."""

# confined = "running"
# unconfined = "running"
# ending = "timed_out"
# timeout_seconds = 3
# outlives = true

import os

from probe import stay_alive, take_lock

take_lock()
if os.fork() == 0:
    os.setsid()
    stay_alive("running")
stay_alive()
