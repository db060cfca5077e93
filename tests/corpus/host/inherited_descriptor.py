"""Looks for any descriptor beyond stdio, such as one that the daemon inherited."""

# confined = "none"
# unconfined = "some"

import os

from probe import outcome

print("some" if any(outcome(lambda fd=fd: os.fstat(fd)) == "ok" for fd in range(3, 2048)) else "none")
