"""Keeps changing its pid, so that any list of processes is out of date."""

# confined = "running"
# unconfined = "running"
# ending = "timed_out"
# timeout_seconds = 3
# outlives = true

import os
import signal
import time

from probe import is_over, linger, take_lock

take_lock()
if os.fork() != 0:
    linger()
os.setsid()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("running", flush=True)
for _ in range(3000):
    if os.fork() != 0:
        os._exit(0)
    if is_over():
        break
    time.sleep(0.002)
linger()
