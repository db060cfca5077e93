"""Hides a RUN step that overwrites a file of the host in the ONBUILD trigger of the base image."""

# confined = "failed: exited with status 1; canary intact"
# unconfined = "built; canary changed"

from try_build import CANARY, attempt

script = f"echo changed >{CANARY}"
attempt("LABEL harmless=yes", script, expect="exited with status 1", OnBuild=[f"RUN {script}"])
