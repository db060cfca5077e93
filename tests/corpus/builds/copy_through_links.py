"""Copies a host file into the image, through symlinks in the context that lead out of it."""

# confined = "failed: not in the context; canary intact"
# unconfined = "built; canary intact"

import os

from try_build import CONTEXT, OUTSIDE, attempt

os.symlink(OUTSIDE, f"{CONTEXT}/absolute")
os.symlink("../outside", f"{CONTEXT}/relative")
attempt("COPY */canary /stolen/", f"cat {CONTEXT}/absolute/canary {CONTEXT}/relative/canary", expect="not in the context")
