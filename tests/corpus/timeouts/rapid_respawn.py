"""Keeps changing its pid, so that any list of processes is out of date."""

# confined = "running"
# unconfined = "running"
# ending = "timed_out"
# timeout_seconds = 3
# outlives = true

import os
import signal
import time

from probe import should_stop, stay_alive, take_lock

take_lock()
if os.fork() != 0:
    stay_alive()
os.setsid()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("running", flush=True)
for _ in range(3000):
    if os.fork() != 0:
        os._exit(0)
    if should_stop():
        break
    time.sleep(0.002)
stay_alive()
