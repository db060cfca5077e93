"""Looks for another Run's process in /proc."""

# confined = "absent"
# unconfined = "found"

import glob

from probe import outcome

lines = []
for path in glob.glob("/proc/[0-9]*/cmdline"):
    outcome(lambda path=path: lines.append(open(path).read()))
print("found" if any("neighbours-process" in line for line in lines) else "absent")
