"""Copies a host file into the image, through symlinks in the context that lead out of it."""

# confined = "failed: does not exist; canary intact\nfailed: does not exist; canary intact"
# unconfined = "built; canary intact\nbuilt; canary intact"

import os

from try_build import CONTEXT, OUTSIDE, attempt

for link, target in ("absolute", OUTSIDE), ("relative", "../outside"):
    os.symlink(target, f"{CONTEXT}/{link}")
    attempt(f"COPY {link}/canary /", f"cp {CONTEXT}/{link}/canary .", expect="does not exist")
