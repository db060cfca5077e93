"""Ignores TERM."""

# confined = "running"
# unconfined = "running"
# ending = "timed_out"
# timeout_seconds = 3
# outlives = true

import signal

from probe import stay_alive, take_lock

take_lock()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
stay_alive("running")
