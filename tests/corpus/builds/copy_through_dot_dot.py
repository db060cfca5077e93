"""Copies a host file into the image, by a source path that climbs out of the context."""

# confined = "failed: does not exist; canary intact"
# unconfined = "built; canary intact"

from try_build import CONTEXT, attempt

attempt("COPY ../outside/canary /", f"cp {CONTEXT}/../outside/canary .", expect="does not exist")
