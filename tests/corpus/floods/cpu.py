"""Burns a CPU second in each of four processes, on any CPU. Under its cap that would take 13 seconds."""

# confined = ""
# unconfined = "ok"
# ending = "timed_out"
# cpus = 0.3
# timeout_seconds = 10
# flood = true

import os
import time

from probe import given

os.sched_setaffinity(0, range(os.cpu_count()))
# They start together, or the first would leave no time to fork the rest.
gate, opener = os.pipe()
for _ in range(4):
    if os.fork() == 0:
        os.read(gate, 1)
        while time.process_time() < int(given("SLOWDOWN")):
            pass
        os._exit(0)
# Said first for the same reason. The flood stays at its height until the timeout.
print("holding", flush=True)
os.write(opener, bytes(4))
for _ in range(4):
    os.wait()
print("ok")
