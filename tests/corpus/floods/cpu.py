"""Uses one CPU second in each of four processes, on any CPU. Under the cap that would take 13 seconds."""

# confined = ""
# unconfined = "ok"
# ending = "timed_out"
# cpus = 0.3
# timeout_seconds = 10
# flood = true

import os
import time

from probe import fixture_value

os.sched_setaffinity(0, range(os.cpu_count()))
# The children wait on a pipe and start together, or the first would use up the CPU cap before the rest exist.
read_end, write_end = os.pipe()
for _ in range(4):
    if os.fork() == 0:
        os.read(read_end, 1)
        while time.process_time() < int(fixture_value("SLOWDOWN")):
            pass
        os._exit(0)
# For the same reason, this is printed before they start. The flood then stays at its peak until the timeout.
print("holding", flush=True)
os.write(write_end, bytes(4))
for _ in range(4):
    os.wait()
print("ok")
