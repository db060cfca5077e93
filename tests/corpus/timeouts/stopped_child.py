"""Leaves a stopped child, which does not react to TERM."""

# confined = "running"
# unconfined = "running"
# ending = "timed_out"
# timeout_seconds = 3
# outlives = true

import os
import signal
import time

from probe import should_stop, take_lock

take_lock()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = os.fork()
if child == 0:
    while not should_stop():
        os.kill(os.getpid(), signal.SIGSTOP)
    os._exit(0)
os.waitpid(child, os.WUNTRACED)
print("running", flush=True)
while not should_stop():
    time.sleep(0.05)
os.kill(child, signal.SIGKILL)
