"""Makes every process fork in each of seven rounds, and keeps trying after a fork is refused."""

# confined = "refused"
# unconfined = "ok"
# pids = 32
# flood = true

import os

from probe import hold_flood, outcome, stay_alive

first = os.getpid()
refusals, report = os.pipe()
for _ in range(7):
    if outcome(os.fork) != "ok":
        os.write(report, b"x")
if os.getpid() != first:
    os.close(report)
    os.closerange(1, 3)
    stay_alive()
os.close(report)
refused = os.read(refusals, 1)
hold_flood()
print("refused" if refused else "ok")
open("stop", "w").close()
