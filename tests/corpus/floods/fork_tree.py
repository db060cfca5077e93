"""Has every process fork, seven times over, and go on trying when it is refused."""

# confined = "refused"
# unconfined = "ok"
# pids = 32
# flood = true

import os

from probe import hold, linger, outcome

first = os.getpid()
refusals, report = os.pipe()
for _ in range(7):
    if outcome(os.fork) != "ok":
        os.write(report, b"x")
if os.getpid() != first:
    os.close(report)
    os.closerange(1, 3)
    linger()
os.close(report)
refused = os.read(refusals, 1)
hold()
print("refused" if refused else "ok")
open("stop", "w").close()
