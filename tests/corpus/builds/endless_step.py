"""Ignores TERM in a RUN step, and outlasts the step's timeout."""

# confined = "failed: timed out; canary intact"
# unconfined = "built; canary intact"

from try_build import SLOWDOWN, attempt

script = "trap '' TERM; sleep"
# The control shows that the TERM with which most tools end a step does not end this one.
control = f'timeout --preserve-status {0.2 * SLOWDOWN} sh -c "{script} {0.4 * SLOWDOWN}"'
attempt(f"RUN {script} {30 * SLOWDOWN}", control, flags=[f"--timeout={200 * SLOWDOWN}ms"], expect="timed out")
