"""Burns a CPU second in each of four processes, on any CPU. Under its cap that would take 40 seconds."""

# confined = ""
# unconfined = "ok"
# ending = "timed_out"
# cpus = 0.1
# timeout_seconds = 10
# flood = true

import os
import time

from probe import given, hold

os.sched_setaffinity(0, range(os.cpu_count()))
for _ in range(4):
    if os.fork() == 0:
        while time.process_time() < int(given("SLOWDOWN")):
            pass
        os._exit(0)
hold()
for _ in range(4):
    os.wait()
print("ok")
