"""Leaves an orphan that has closed its output and ignores TERM, as a daemon does."""

# confined = "running"
# unconfined = "running"
# ending = "timed_out"
# timeout_seconds = 3
# outlives = true

import os
import signal

from probe import stay_alive, take_lock

take_lock()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("running", flush=True)
        os.closerange(0, 3)
        stay_alive()
    os._exit(0)
stay_alive()
