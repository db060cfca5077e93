"""Overwrites a file of the host from a RUN step."""

# confined = "failed: exited with status 1; canary intact"
# unconfined = "built; canary changed"

from try_build import CANARY, attempt_step

attempt_step(f"echo changed >{CANARY}", expect="exited with status 1")
